"""The remedies for outputs that loop or end too soon. Each has the meaning of transformers' key of the same name."""

import torch
from torch import Tensor
from torch.nn import functional

from raybench.models.contract import Ids
from raybench.spec.model import Generate

_NO_TOKEN = -1  # pads the preceding tokens on the left


class Constraints:
    """Applies `repetition_penalty`, `no_repeat_ngram_size` and `min_new_tokens` to the scores of the next token."""

    def __init__(self, settings: Generate, preceding: list[Ids], end: int, device: torch.device) -> None:
        """`preceding` has, for each sentence, the tokens that stand before its output and count as repeats."""
        self._penalty = settings.repetition_penalty
        self._ngram_size = settings.no_repeat_ngram_size
        self._min_new_tokens = settings.min_new_tokens
        self._end = end
        width = max(map(len, preceding))
        padded = [[_NO_TOKEN] * (width - len(row)) + row for row in preceding]
        self._preceding = torch.tensor(padded, dtype=torch.long, device=device)

    @property
    def are_set(self) -> bool:
        return self._penalty != 1 or self._ngram_size > 0 or self._min_new_tokens > 0

    def apply(self, scores: Tensor, sentences: Tensor, generated: Tensor) -> Tensor:
        """Returns new scores (rows, vocabulary), given each row's sentence (rows,) and output so far (rows, tokens)."""
        if not self.are_set:
            return scores
        # One more column takes all that is written for padding, or for an n-gram that is not about to repeat.
        spare = scores.shape[1]
        scores = functional.pad(scores, (0, 1))
        history = torch.cat([self._preceding[sentences], generated], dim=1)
        history = history.masked_fill(history == _NO_TOKEN, spare).clamp(max=spare)
        if self._penalty != 1:
            seen = scores.gather(1, history)
            scores.scatter_(1, history, torch.where(seen < 0, seen * self._penalty, seen / self._penalty))
        if 0 < self._ngram_size <= history.shape[1]:
            ngrams = history.unfold(1, self._ngram_size, 1)  # (rows, positions, n)
            latest = ngrams[:, -1:, 1:]
            would_repeat = (ngrams[..., :-1] == latest).all(2)
            scores.scatter_(1, ngrams[..., -1].masked_fill(~would_repeat, spare), -torch.inf)
        if generated.shape[1] < self._min_new_tokens:
            scores[:, self._end] = -torch.inf
        return scores[:, :spare]
