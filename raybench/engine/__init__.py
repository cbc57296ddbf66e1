"""Carries a spec out: checks it, plans its searches, and connects them to the pool and the journal."""
