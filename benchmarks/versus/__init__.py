"""raybench against its peers, in turn, on the same cores and data. `make bench` runs it."""
