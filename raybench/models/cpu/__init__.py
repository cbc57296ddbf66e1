"""Faster ways to the same numbers on a CPU. Each is tested against the plain computation that it names."""
