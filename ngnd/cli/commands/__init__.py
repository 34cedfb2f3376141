"""One module for each `ngn` command."""
