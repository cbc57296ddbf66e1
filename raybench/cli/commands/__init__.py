"""A module for each command, with its `command(arguments)`. Only the one that is called is imported."""
