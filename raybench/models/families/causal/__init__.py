"""Any causal language model of transformers, such as GPT-2, Llama or Qwen."""

from raybench.models.families.causal.config import CausalConfig

__all__ = ["CausalConfig"]
