"""The family `t5` under the name that suits Marian, NLLB, M2M100 and mBART."""

from typing import Literal

from raybench.models.families.t5 import HuggingFaceConfig


class Seq2SeqConfig(HuggingFaceConfig):
    same_family_as = "t5"

    family: Literal["seq2seq"] = "seq2seq"  # type: ignore[assignment]
