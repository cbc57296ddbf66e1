"""The models. `config.py` and `contract.py` say what a family provides, and `families/` holds the families."""
