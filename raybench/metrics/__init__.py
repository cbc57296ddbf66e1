"""The scores of generated text: one table, with a signature for each."""
