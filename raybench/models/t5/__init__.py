"""T5, or any other Hugging Face sequence-to-sequence model."""
