"""The training loop, the default recipes and run folders."""
