"""Turns a trace into a plan: fused pieces, and ordinary calls on real tensors."""
