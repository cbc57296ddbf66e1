"""The optimizers: the registry of their constructors, defaults and search spaces, and how they are built."""
