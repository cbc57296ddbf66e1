"""Greedy decoding, sampling and beam search, for any model that can take one step.

Only unfinished outputs are computed, and no output depends on the others in its batch.
"""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from raybench.models.contract import Output, Padded, Seq2Seq, Stepper
from raybench.models.cpu.linear import recurrence
from raybench.spec.model import Generate


def generate(model: Seq2Seq, source: Padded, settings: Generate) -> list[Output]:
    return decode(model.stepper(source, settings), source, model.limits(source, settings), settings)


@recurrence()
def decode(model: Stepper, source: Padded, limits: Tensor, settings: Generate) -> list[Output]:
    """`limits` has the most tokens for each output, its end mark included."""
    if settings.method == "beam":
        tokens = _beam_search(model, source.mask, limits, settings)
    elif settings.method == "sample":
        tokens = _token_by_token(model, limits, _sampler(source, settings))
    else:
        tokens = _token_by_token(model, limits, _likeliest)
    rows = [row[:limit] for row, limit in zip(tokens.tolist(), limits.tolist(), strict=True)]
    return [Output(row[: row.index(model.end)], False) if model.end in row else Output(row, True) for row in rows]


Choose = Callable[[Tensor, Tensor], Tensor]  # the next tokens, from the rows' logits and their sentences' numbers


def _token_by_token(model: Stepper, limits: Tensor, choose: Choose) -> Tensor:
    outputs = limits.new_full((len(limits), int(limits.max())), model.end)
    sentences = torch.arange(len(limits), device=limits.device)
    tokens = torch.full_like(limits, model.start)
    for position in range(outputs.shape[1]):
        outputs[sentences, position] = tokens = choose(model.step(tokens)[0], sentences)
        [rows] = ((tokens != model.end) & (limits[sentences] > position + 1)).nonzero(as_tuple=True)
        if not len(rows):
            break
        if len(rows) < len(sentences):
            sentences, tokens = sentences[rows], tokens[rows]
            model.keep(rows)
    return outputs


def _likeliest(logits: Tensor, sentences: Tensor) -> Tensor:
    """On a CPU, NumPy's is ten times faster than torch's."""
    return torch.from_numpy(logits.detach().numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _sampler(source: Padded, settings: Generate) -> Choose:
    """Each sentence has a stream of its own, seeded by its tokens. So batches, workers and devices don't change it."""
    streams = [random.Random(f"{settings.seed} {ids[mask].tolist()}") for ids, mask in zip(*source, strict=True)]

    def choose(logits: Tensor, sentences: Tensor) -> Tensor:
        logits = logits.double()
        shares = ((logits - logits.amax(1, keepdim=True)) / settings.temperature).softmax(1).cumsum(1)
        draws = shares.new_tensor([streams[sentence].random() for sentence in sentences.tolist()])
        return (shares[:, :-1] <= draws[:, None]).sum(1)

    return choose


def _beam_search(model: Stepper, source_mask: Tensor, limits: Tensor, settings: Generate) -> Tensor:
    """Ranks by `log P / ((5 + n) / 6)^α + β Σ log min(attention received, 1)` (Wu et al. 2016).

    Each step takes a sentence's best `width` continuations. Those that end, or reach the limit, compete for its
    output. The others go on, for as long as they could still win.
    """
    count, width, device = len(limits), settings.beam_width, limits.device
    outputs = limits.new_full((count, int(limits.max())), model.end)
    best = torch.full((count,), -torch.inf, device=device)
    # log P can only fall, and the coverage term is at most 0. So log P over this bounds every score to come.
    most_divisor = ((5 + limits) / 6) ** settings.length_penalty

    # For each row: its sentence, its place in that sentence's beam, and its output so far.
    sentences, places = torch.arange(count, device=device), torch.zeros_like(limits)
    tokens = torch.full_like(limits, model.start)[:, None]
    log_p, received = torch.zeros_like(best), torch.zeros_like(source_mask, dtype=best.dtype)
    for length in range(1, outputs.shape[1] + 1):
        logits, attention = model.step(tokens[:, -1])
        # (rows, options): no row can have more than `width` of its continuations chosen.
        top, options = logits.topk(min(width, logits.shape[1]))
        option_log_p = log_p[:, None] + (top - logits.logsumexp(1, keepdim=True))
        scores = option_log_p / ((5 + length) / 6) ** settings.length_penalty
        if settings.coverage_penalty and attention is not None:
            received = received + attention
            covered = received.clamp(torch.finfo(received.dtype).tiny, 1).log()
            scores = scores + settings.coverage_penalty * (covered * source_mask[sentences]).sum(1, keepdim=True)

        # (sentences, width): the chosen continuations. An empty place scores minus infinity.
        beams = scores.new_full((count, width, scores.shape[1]), -torch.inf)
        beams[sentences, places] = scores
        row_at = places.new_zeros(count, width)
        row_at[sentences, places] = torch.arange(len(places), device=device)
        scores, chosen = beams.flatten(1).topk(width)
        parents, columns = row_at.gather(1, chosen // options.shape[1]), chosen % options.shape[1]
        new_tokens, new_log_p = options[parents, columns], option_log_p[parents, columns]

        over = (new_tokens == model.end) | (limits[:, None] == length)
        challenger, place = scores.masked_fill(~over, -torch.inf).max(1)
        [won] = (challenger > best).nonzero(as_tuple=True)
        best[won] = challenger[won]
        outputs[won, : length - 1] = tokens[parents[won, place[won]], 1:]
        outputs[won, length - 1] = new_tokens[won, place[won]]

        goes_on = ~over & scores.isfinite() & (new_log_p / most_divisor[:, None] > best[:, None])
        sentences, places = goes_on.nonzero(as_tuple=True)
        if not len(sentences):
            break
        rows = parents[goes_on]
        tokens = torch.cat([tokens[rows], new_tokens[goes_on][:, None]], dim=1)
        log_p, received = new_log_p[goes_on], received[rows]
        model.keep(rows)
    return outputs
