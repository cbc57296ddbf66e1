"""The loss that every model family trains on."""

from torch import Tensor
from torch.nn import functional

IGNORED = -100  # the label that torch and transformers leave out of a loss


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float | Tensor) -> Tensor:
    """Summed over the labels. `logits` has one more dimension than they have: the vocabulary."""
    if not isinstance(smoothing, Tensor):
        return functional.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), reduction="sum", label_smoothing=smoothing
        )
    # torch takes the smoothing as a number, which a compiler would build into its program.
    log_p = logits.float().log_softmax(-1)
    right = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(right + smoothing * (log_p.mean(-1) - right)).masked_fill(labels == IGNORED, 0).sum()
