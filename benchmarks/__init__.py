"""Races of baracuda_torch against PyTorch. docs/performance.md describes the method."""
