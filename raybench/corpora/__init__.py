"""Reads text pairs from files, the hub and named corpora, and splits them. Start at `reading.read_corpus`."""
