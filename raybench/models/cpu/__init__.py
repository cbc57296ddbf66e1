"""Faster CPU versions of matmuls, dropout and the output loss. Each is tested against the plain one that it names."""
