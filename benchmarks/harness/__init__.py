"""What every benchmark shares: inputs, checks, timing, the command line, tables and charts."""
