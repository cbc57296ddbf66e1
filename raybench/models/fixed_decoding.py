"""The searches of decoding.py in fixed shapes, so that a device chooses each token without the host.

A sentence that has ended is still computed. The host asks which have only every few tokens. The position is a tensor,
so every token runs the same operations on the same shapes.
"""

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from raybench.models.contract import Output, Padded, Seq2Seq, Stepper, room_for_tokens
from raybench.models.decoding import output_of, random_streams
from raybench.placement import Placement
from raybench.spec.model import Generate

TOKENS_PER_READ = 8

_NO_TOKEN = -1  # pads a history on the left


def decode(model: Seq2Seq, source: Padded, settings: Generate, placement: Placement) -> list[Output]:
    """Returns an output for each source. `source` is on the host."""
    stepper = model.stepper(Padded(*map(placement.shard_rows, source)), settings)
    limits = model.limits(source, settings).tolist()
    search = (_BeamSearch if settings.width > 1 else _TokenByToken)(model, source, limits, stepper, settings, placement)
    sentences = list(range(len(limits)))  # those that are on the device
    outputs: dict[int, Output] = {}
    for length in range(1, max(limits) + 1):
        search.advance(is_first=length == 1)
        if length % TOKENS_PER_READ and length < max(limits):
            continue
        [ended] = placement.to_host(search.state["ended"])
        going_on = numpy.flatnonzero(~ended.numpy()).tolist()
        # Where other shapes cost nothing, one output that loops shouldn't keep a whole batch's rows computed.
        if len(going_on) > (0 if placement.compiles else len(sentences) // 2):
            continue
        [tokens] = placement.to_host(search.state["output"])
        for sentence, row in zip(sentences, tokens[:, -length:].tolist(), strict=True):
            outputs[sentence] = output_of(row[: limits[sentence]], stepper.end)
        if not going_on:
            break
        sentences = [sentences[index] for index in going_on]
        search.keep_sentences(placement.shard_rows(torch.tensor(going_on)))
    return [outputs[sentence] for sentence in range(len(limits))]


class _Search:
    """What all methods share. Each tensor of `state` has a row for each sentence.

    A history is all that a hypothesis has read and written. It is aligned on the right, and moves left at each token.
    """

    def __init__(
        self,
        model: Seq2Seq,
        source: Padded,
        limits: list[int],
        stepper: Stepper,
        settings: Generate,
        placement: Placement,
    ) -> None:
        self.stepper = stepper
        self.settings = settings
        self.placement = placement
        self.room = room_for_tokens(max(limits))
        counts_repeats = settings.repetition_penalty != 1 or settings.no_repeat_ngram_size > 0
        self.is_constrained = counts_repeats or settings.min_new_tokens > 0
        preceding = model.preceding_tokens(source) if counts_repeats else [[] for _ in limits]
        columns = self.room + room_for_tokens(max(map(len, preceding)))
        count = len(limits)
        on_host = {
            "limits": torch.tensor(limits),
            "position": torch.zeros(count, 1, dtype=torch.long),  # the number of tokens that have been written
            "ended": torch.zeros(count, dtype=torch.bool),
            "tokens": torch.full((count,), stepper.start),  # what the model reads next
            "output": torch.tensor([[_NO_TOKEN] * (columns - len(row)) + row for row in preceding]),
        }
        on_host |= self.own_state(source, on_host)
        self.state = {name: placement.shard_rows(tensor) for name, tensor in on_host.items()}

    def own_state(self, source: Padded, shared: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors that the method adds to the state, on the host."""
        raise NotImplementedError

    def advance(self, *, is_first: bool) -> None:
        """Writes one more token. The model's step is a program of its own, which all methods then share."""
        raise NotImplementedError

    def keep_sentences(self, sentences: Tensor) -> None:
        width = self.settings.width
        self.state = {name: tensor[sentences] for name, tensor in self.state.items()}
        self.stepper.keep((sentences[:, None] * width + torch.arange(width, device=sentences.device)).flatten())

    def constrained(self, scores: Tensor, history: Tensor) -> Tensor:
        """Does what `Constraints` does, to scores (sentences, beams, vocabulary) after a history for each beam."""
        settings = self.settings
        vocabulary = scores.shape[2]

        def among(tokens: Tensor) -> Tensor:
            """Only ones are scattered, since a device may either add or overwrite where an index repeats."""
            columns = tokens.masked_fill(tokens == _NO_TOKEN, vocabulary).clamp(max=vocabulary)
            # One spare column would do, but XLA can't scatter into fewer columns than there are indices.
            zeros = scores.new_zeros(*scores.shape[:2], max(vocabulary + 1, columns.shape[2]))
            return zeros.scatter(2, columns, 1.0)[..., :vocabulary] > 0

        penalty = settings.repetition_penalty
        if penalty != 1:
            scores = torch.where(among(history), torch.where(scores < 0, scores * penalty, scores / penalty), scores)
        size = settings.no_repeat_ngram_size
        if 0 < size <= history.shape[2]:
            starts = history.shape[2] - size + 1
            last_tokens = history[..., size - 1 :]  # of each n-gram. It stays only if the rest are the latest tokens
            for offset in range(size - 1):
                differs = history[..., offset : offset + starts] != history[..., starts + offset, None]
                last_tokens = last_tokens.masked_fill(differs, _NO_TOKEN)
            scores = scores.masked_fill(among(last_tokens), -torch.inf)
        if settings.min_new_tokens:
            is_end = torch.arange(vocabulary, device=scores.device) == self.stepper.end
            too_short = self.state["position"] < settings.min_new_tokens
            scores = scores.masked_fill(too_short[..., None] & is_end, -torch.inf)
        return scores


class _TokenByToken(_Search):
    """Greedy decoding and sampling. A sentence's output is its one history."""

    def own_state(self, source: Padded, shared: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.settings.method != "sample":
            return {}
        draws = [[stream.random() for _ in range(self.room)] for stream in random_streams(source, self.settings)]
        dtype = self.placement.widest_float
        return {"draws": torch.tensor(draws, dtype=dtype).clamp(max=1 - torch.finfo(dtype).eps)}

    def advance(self, *, is_first: bool) -> None:
        logits, _ = self.stepper.step(self.state["tokens"])
        self.placement.end_program()
        self._choose(logits)
        self.placement.end_program()

    def _choose(self, logits: Tensor) -> None:
        state = self.state
        if self.is_constrained:
            logits = self.constrained(logits[:, None], state["output"][:, None])[:, 0]
        tokens = self._sample(logits) if self.settings.method == "sample" else logits.argmax(1)
        state["tokens"] = tokens
        state["output"] = _followed_by(state["output"], tokens)
        state["position"] = state["position"] + 1
        state["ended"] = state["ended"] | (tokens == self.stepper.end) | (state["limits"] <= state["position"][:, 0])

    def _sample(self, logits: Tensor) -> Tensor:
        draws = self.state["draws"].gather(1, self.state["position"])
        logits = logits.to(draws.dtype)
        temperature = max(self.settings.temperature, torch.finfo(draws.dtype).tiny)
        cumulative = ((logits - logits.amax(1, keepdim=True)) / temperature).softmax(1).cumsum(1)
        # In 32 bits the total may fall short of a draw, which would then choose the last token, however unlikely.
        return (cumulative[:, :-1] <= draws * cumulative[:, -1:]).sum(1)


class _BeamSearch(_Search):
    """Every sentence has all its beams. One without a hypothesis has a log P of minus infinity."""

    def own_state(self, source: Padded, shared: dict[str, Tensor]) -> dict[str, Tensor]:
        count, width, exponent = len(source.ids), self.settings.width, self.settings.length_penalty
        divisors = [((5 + length) / 6) ** exponent for length in range(1, self.room + 1)]
        return {
            "histories": shared["output"][:, None].repeat(1, width, 1),
            "log_p": functional.pad(torch.zeros(count, 1), (0, width - 1), value=-torch.inf),
            "received": torch.zeros(count, width, source.mask.shape[1]),
            "source_mask": source.mask[:, None].float(),
            "best": torch.full((count,), -torch.inf),  # the output's score
            "divisors": torch.tensor(divisors, dtype=torch.float64).float().repeat(count, 1),
            "max_divisor": ((5 + shared["limits"][:, None]) / 6) ** exponent,
        }

    def advance(self, *, is_first: bool) -> None:
        width = self.settings.width
        logits, attention = self.stepper.step(self.state["tokens"].flatten())
        self.placement.end_program()
        if is_first:  # the model has one row for each sentence, as yet
            logits = _repeated(logits, width)
            attention = None if attention is None else _repeated(attention, width)
            self.placement.end_program()
        rows = self._choose(logits, attention)
        self.placement.end_program()
        self.stepper.keep(rows.div(width, rounding_mode="floor") if is_first else rows)
        self.placement.end_program()

    def _choose(self, logits: Tensor, attention: Tensor | None) -> Tensor:
        """Returns the row that each new hypothesis continues, (sentences * beams,)."""
        state, settings = self.state, self.settings
        count, width = state["log_p"].shape
        logits = logits.reshape(count, width, -1)
        most = min(width, logits.shape[2])
        if self.is_constrained:
            top, options = self.constrained(logits.log_softmax(2), state["histories"]).topk(most)
        else:
            top, options = logits.topk(most)
            top = top - logits.logsumexp(2, keepdim=True)
        option_log_p = state["log_p"][..., None] + top
        scores = option_log_p / state["divisors"].gather(1, state["position"])[..., None]
        if settings.coverage_penalty and attention is not None:
            state["received"] = state["received"] + attention.reshape(count, width, -1)
            covered = state["received"].clamp(torch.finfo(torch.float32).tiny, 1).log()
            scores = scores + settings.coverage_penalty * (covered * state["source_mask"]).sum(2, keepdim=True)

        # (sentences, beams): the chosen continuations.
        scores, chosen = scores.masked_fill(state["log_p"][..., None] == -torch.inf, -torch.inf).flatten(1).topk(width)
        parents = chosen.div(most, rounding_mode="floor")
        tokens = options.flatten(1).gather(1, chosen)
        log_p = option_log_p.flatten(1).gather(1, chosen)
        state["tokens"] = tokens
        state["histories"] = _followed_by(_of_beams(state["histories"], parents), tokens)
        state["position"] = state["position"] + 1
        if settings.coverage_penalty:
            state["received"] = _of_beams(state["received"], parents)

        finished = (tokens == self.stepper.end) | (state["limits"][:, None] == state["position"])
        best_finished, beam = scores.masked_fill(~finished, -torch.inf).max(1)
        improved = best_finished > state["best"]
        state["best"] = torch.where(improved, best_finished, state["best"])
        unchanged = _followed_by(state["output"], torch.full_like(beam, self.stepper.end))
        state["output"] = torch.where(improved[:, None], _of_beams(state["histories"], beam[:, None])[:, 0], unchanged)

        alive = ~finished & (scores.abs() < torch.inf) & (log_p / state["max_divisor"] > state["best"][:, None])
        state["log_p"] = log_p.masked_fill(~alive, -torch.inf)
        state["ended"] = ~alive.any(1)
        return (parents + width * torch.arange(count, device=parents.device)[:, None]).flatten()


def _followed_by(histories: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([histories[..., 1:], tokens[..., None]], dim=-1)


def _of_beams(by_beam: Tensor, beams: Tensor) -> Tensor:
    """Returns the rows of (sentences, beams, columns) that `beams` lists for each sentence."""
    return by_beam.gather(1, beams[..., None].expand(-1, -1, by_beam.shape[2]))


def _repeated(rows: Tensor, times: int) -> Tensor:
    return rows[:, None].expand(-1, times, -1).flatten(0, 1)
