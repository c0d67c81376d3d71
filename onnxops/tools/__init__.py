"""The command line, and `validate`."""
