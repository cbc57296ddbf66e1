"""Greedy decoding, sampling and beam search, for any model that can take one step.

Only unfinished outputs are computed, and no output depends on the others in its batch. This is a CPU's path, and
the one against which fixed_decoding.py is checked on other devices.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raybench.models.constraints import Constraints
from raybench.models.contract import Ids, Output, Padded, Seq2Seq, Stepper
from raybench.models.cpu.linear import recurrence
from raybench.spec.model import Generate


def generate(model: Seq2Seq, source: Padded, settings: Generate) -> list[Output]:
    """Returns an output for each source, by the method that `settings` names."""
    stepper = model.stepper(source, settings)
    return decode(stepper, source, model.limits(source, settings), model.preceding_tokens(source), settings)


@recurrence()
def decode(model: Stepper, source: Padded, limits: Tensor, preceding: list[Ids], settings: Generate) -> list[Output]:
    """Runs a stepper to the end. `limits` and `preceding` come from the `Seq2Seq` methods of those names."""
    constraints = Constraints(settings, preceding, model.end, limits.device)
    if settings.width > 1:
        tokens = _beam_search(model, source.mask, limits, constraints, settings)
    elif settings.method == "sample":
        tokens = _token_by_token(model, limits, constraints, _sampler(source, settings))
    else:
        tokens = _token_by_token(model, limits, constraints, _argmax)
    rows = [row[:limit] for row, limit in zip(tokens.tolist(), limits.tolist(), strict=True)]
    return [output_of(row, model.end) for row in rows]


def nearest_in_transformers(settings: Generate, forced_tokens: int = 0) -> dict[str, Any]:
    """Returns the `GenerationConfig` arguments that come closest to these settings, less `max_new_tokens`.

    `forced_tokens` start every output, as a language tag does. That library counts them as new tokens.
    """
    arguments = settings.model_dump(include={"no_repeat_ngram_size", "repetition_penalty"}, exclude_defaults=True)
    if settings.min_new_tokens:
        arguments["min_new_tokens"] = settings.min_new_tokens + forced_tokens
    if settings.method == "sample":
        arguments |= {"do_sample": True, "temperature": settings.temperature, "top_k": 0}
    elif settings.width > 1:
        arguments |= {"num_beams": settings.width, "length_penalty": settings.length_penalty}
    return arguments


def output_of(tokens: list[int], end: int) -> Output:
    if end in tokens:
        return Output(tokens[: tokens.index(end)], capped=False)
    return Output(tokens, capped=True)


# Takes the logits (rows, vocabulary) and each row's sentence index (rows,), and returns the next tokens (rows,).
ChooseTokens = Callable[[Tensor, Tensor], Tensor]


def _token_by_token(model: Stepper, limits: Tensor, constraints: Constraints, choose: ChooseTokens) -> Tensor:
    """Decodes one hypothesis per sentence, and returns (sentences, tokens), padded with the end token."""
    outputs = limits.new_full((len(limits), int(limits.max())), model.end)
    sentences = torch.arange(len(limits), device=limits.device)
    tokens = torch.full_like(limits, model.start)
    for position in range(outputs.shape[1]):
        logits, _ = model.step(tokens)
        tokens = choose(constraints.apply(logits, sentences, outputs[sentences, :position]), sentences)
        outputs[sentences, position] = tokens
        [rows] = ((tokens != model.end) & (limits[sentences] > position + 1)).nonzero(as_tuple=True)
        if not len(rows):
            break
        if len(rows) < len(sentences):
            sentences = sentences[rows]
            tokens = tokens[rows]
            model.keep(rows)
    return outputs


def _argmax(logits: Tensor, sentences: Tensor) -> Tensor:
    """Chooses greedily. On a CPU, NumPy's argmax is ten times faster than torch's."""
    return torch.from_numpy(logits.detach().numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def random_streams(source: Padded, settings: Generate) -> list[random.Random]:
    """Returns a generator for each sentence, seeded by its tokens, so no batch, worker or device changes its draws."""
    return [random.Random(f"{settings.seed} {ids[mask].tolist()}") for ids, mask in zip(*source, strict=True)]


def _sampler(source: Padded, settings: Generate) -> ChooseTokens:
    streams = random_streams(source, settings)

    def choose(logits: Tensor, sentences: Tensor) -> Tensor:
        logits = logits.double()
        cumulative = ((logits - logits.amax(1, keepdim=True)) / settings.temperature).softmax(1).cumsum(1)
        draws = cumulative.new_tensor([streams[sentence].random() for sentence in sentences.tolist()])
        return (cumulative[:, :-1] <= draws[:, None]).sum(1)

    return choose


def _beam_search(
    model: Stepper, source_mask: Tensor, limits: Tensor, constraints: Constraints, settings: Generate
) -> Tensor:
    """Ranks by `log P / ((5 + n) / 6)^α + β Σ log min(attention received, 1)` (Wu et al. 2016).

    Each step takes a sentence's best `width` continuations. Those that end, or reach the limit, compete for its
    output. The others go on, for as long as they could still win.
    """
    count = len(limits)
    width = settings.beam_width
    device = limits.device
    outputs = limits.new_full((count, int(limits.max())), model.end)
    best = torch.full((count,), -torch.inf, device=device)
    # log P can only fall, and the coverage term is at most 0. So log P over this bounds every score to come.
    max_divisor = ((5 + limits) / 6) ** settings.length_penalty

    # For each row: its sentence, its index in that sentence's beam, its output so far, that output's log P, and the
    # attention that each source token has received.
    sentences = torch.arange(count, device=device)
    beam_indices = torch.zeros_like(limits)
    tokens = torch.full_like(limits, model.start)[:, None]
    log_p = torch.zeros_like(best)
    received = torch.zeros_like(source_mask, dtype=best.dtype)
    for length in range(1, outputs.shape[1] + 1):
        logits, attention = model.step(tokens[:, -1])
        # (rows, options): no row can have more than `width` of its continuations chosen.
        most = min(width, logits.shape[1])
        if constraints.are_set:  # as in transformers, a beam's act on log P, which is not normalized again
            top, options = constraints.apply(logits.log_softmax(1), sentences, tokens[:, 1:]).topk(most)
        else:
            top, options = logits.topk(most)
            top = top - logits.logsumexp(1, keepdim=True)
        option_log_p = log_p[:, None] + top
        scores = option_log_p / ((5 + length) / 6) ** settings.length_penalty
        if settings.coverage_penalty and attention is not None:
            received = received + attention
            covered = received.clamp(torch.finfo(received.dtype).tiny, 1).log()
            scores = scores + settings.coverage_penalty * (covered * source_mask[sentences]).sum(1, keepdim=True)

        # (sentences, width): the chosen continuations. A beam without a hypothesis scores minus infinity.
        beams = scores.new_full((count, width, scores.shape[1]), -torch.inf)
        beams[sentences, beam_indices] = scores
        row_at = beam_indices.new_zeros(count, width)
        row_at[sentences, beam_indices] = torch.arange(len(beam_indices), device=device)
        scores, chosen = beams.flatten(1).topk(width)
        parents = row_at.gather(1, chosen // options.shape[1])
        columns = chosen % options.shape[1]
        new_tokens = options[parents, columns]
        new_log_p = option_log_p[parents, columns]

        finished = (new_tokens == model.end) | (limits[:, None] == length)
        best_finished, beam_index = scores.masked_fill(~finished, -torch.inf).max(1)
        [improved] = (best_finished > best).nonzero(as_tuple=True)
        best[improved] = best_finished[improved]
        outputs[improved, : length - 1] = tokens[parents[improved, beam_index[improved]], 1:]
        outputs[improved, length - 1] = new_tokens[improved, beam_index[improved]]

        alive = ~finished & scores.isfinite() & (new_log_p / max_divisor[:, None] > best[:, None])
        sentences, beam_indices = alive.nonzero(as_tuple=True)
        if not len(sentences):
            break
        rows = parents[alive]
        tokens = torch.cat([tokens[rows], new_tokens[alive][:, None]], dim=1)
        log_p = new_log_p[alive]
        received = received[rows]
        model.keep(rows)
    return outputs
