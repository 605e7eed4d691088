"""The `tropc` command: thin commands, and their output."""
