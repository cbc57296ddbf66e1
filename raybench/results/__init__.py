"""What was found: the journal's rows, the results folder and its CSV files."""
