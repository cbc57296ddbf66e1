"""Records and reads an experiment's results: the journal, its index, the results folder and its CSV files."""
