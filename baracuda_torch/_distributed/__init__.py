"""Runs the operators on DTensors."""
