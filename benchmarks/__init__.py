"""Races of baracuda_torch against PyTorch. docs/benchmarks.md describes the method."""
