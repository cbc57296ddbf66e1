"""The training loop and all that it needs. Nothing here knows of Ray."""
