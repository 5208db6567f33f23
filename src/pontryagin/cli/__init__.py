"""The `pontryagin` command, one file for each subcommand."""
