"""T5, or any other Hugging Face sequence-to-sequence model."""

from raybench.models.families.t5.config import HuggingFaceConfig

__all__ = ["HuggingFaceConfig"]
