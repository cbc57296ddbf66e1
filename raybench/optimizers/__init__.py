"""The gradient methods: one table of constructors, defaults and spaces."""
