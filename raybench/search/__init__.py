"""The search strategies and their budgets. They need neither torch nor a running Ray."""
