"""Published experiments, one to a file."""
