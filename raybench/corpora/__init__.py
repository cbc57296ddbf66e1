"""Text pairs from files and from the built-in grammar, and their splits."""
