"""The model families, behind one sequence-to-sequence contract."""
