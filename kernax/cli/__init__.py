"""The `kernax` command."""
