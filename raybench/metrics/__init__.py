"""The metrics of generated text. `registry.py` lists them, and every score comes with a signature."""
