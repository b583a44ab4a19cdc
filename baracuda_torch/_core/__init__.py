"""What it takes to make a native kernel a PyTorch operator. Knows no operator itself."""
