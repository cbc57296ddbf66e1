"""Turns a spec into a plan, and the plan's searches into jobs. It records what comes back."""
