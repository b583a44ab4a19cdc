"""One file for each operator: its function, derivatives, and rules for each PyTorch mode."""
