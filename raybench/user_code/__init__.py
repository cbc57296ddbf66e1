"""Code that a spec names, such as an optimizer or a metric: its import, its fingerprint, and a time limit on it."""
