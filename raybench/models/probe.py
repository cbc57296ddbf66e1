"""Tries a model on two pairs, for the mistakes that would give wrong results and no error."""

from itertools import islice

import torch
from torch import Tensor

from raybench.corpora.dataset import Dataset
from raybench.models.contract import Padded, Seq2Seq

_CPU = torch.device("cpu")
_TOLERANCE = 1e-3  # as a share of the largest logit
_EXTRA_PADDING = 2  # tokens


def broken_promise(model: Seq2Seq, dataset: Dataset) -> str | None:
    """Returns what the model does wrong and the remedy, as words that follow its name. It may also raise."""
    pairs = list(islice(dataset.splits["train"], 2))
    room = model.most_tokens[0] - _EXTRA_PADDING
    sources = [ids[:room] for ids in model.encode_sources([pair.source for pair in pairs])]
    source = Padded.of(sources, _CPU)
    target = Padded.of(model.encode_targets([pair.target for pair in pairs]), _CPU)
    padded_source = Padded.of(sources, _CPU, source.ids.shape[1] + _EXTRA_PADDING)
    with torch.random.fork_rng(devices=[]):  # this may be the user's own process
        return _in_evaluation(model, source, padded_source, target) or _in_training(model, source, target)


@torch.no_grad()
def _in_evaluation(model: Seq2Seq, source: Padded, padded_source: Padded, target: Padded) -> str | None:
    model.eval()
    model.reset(1)
    previous = model.shift_right(target)
    logits = model(source, previous)
    expected = (*previous.shape, model.vocabulary_size)
    if logits.shape != expected:
        return f"returns logits of {tuple(logits.shape)}. Return (sentences, target tokens, vocabulary): {expected}."
    if not logits.isfinite().all():
        return "returns logits that aren't finite, before any training. `source.mask` is True at real tokens."
    if _differ(model(source, previous), logits):
        return "is random in evaluation. Apply dropout only if `self.training`."
    model.reset(1)
    if _differ(model(source, previous), logits):
        return "starts from other weights each time. Draw them from torch's own generator, which has the seed."
    other_future = torch.cat([previous[:, :1], (previous[:, 1:] + 1) % model.vocabulary_size], dim=1)
    if _differ(model(source, other_future)[:, 0], logits[:, 0]):
        return "reads later target tokens, so its loss would be far too low. Give its decoder a causal mask."
    if _differ(model(padded_source, previous), logits):
        return "reads the source's padding, so an output would depend on its batch. Hide where `source.mask` is False."
    return None


def _in_training(model: Seq2Seq, source: Padded, target: Padded) -> str | None:
    model.train()
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.loss(source, target).backward()
    for name, buffer in model.named_buffers():
        if name in before and not torch.equal(buffer, before[name]):
            return f"changes its buffer {name} in training, which no checkpoint holds. Use LayerNorm, not BatchNorm."
    return None


def _differ(one: Tensor, other: Tensor) -> bool:
    return not (one - other).abs().max() <= _TOLERANCE * other.abs().max()
