"""What is asked: the spec's models, search spaces, YAML, overrides and presets."""
