"""Code that a spec names, such as an optimizer or a sampler: its import, its fingerprint, and a time limit on it."""
