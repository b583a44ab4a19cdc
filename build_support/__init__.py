"""Builds libbaracuda.so for setup.py. Not installed with the package."""
