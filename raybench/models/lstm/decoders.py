"""Decoders: from the embeddings of the tokens so far to the vectors that give the next tokens' logits.

`step` takes one token. `forward` is teacher forcing: it takes whole targets, longest first, and gives a vector for
each real token, position by position. Only the layers whose input depends on their own attention go step by step there.
`padded` does the same for every position, (B, tokens, H): an accelerator would have to wait to learn which are real.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raybench.models.cpu.linear import Linear, recurrence
from raybench.models.lstm.attention import ATTENTIONS, Memory
from raybench.models.lstm.encoders import Encoding
from raybench.models.lstm.layers import Layer, LstmState, Stack
from raybench.spec.model import Lstm


class DecoderState(NamedTuple):
    """All that a decoder knows of its sentences, a row for each."""

    states: list[LstmState]
    memory: Memory | None = None
    feed: Tensor | None = None  # what the last step's attention adds to the next input
    attention: Tensor | None = None  # the last step's weights, (B, source tokens)

    def keep(self, rows: Tensor) -> "DecoderState":
        states = [(h.index_select(0, rows), c.index_select(0, rows)) for h, c in self.states]
        if self.memory is None or self.feed is None:
            return DecoderState(states)
        return DecoderState(states, self.memory.keep(rows), self.feed.index_select(0, rows))

    def first(self, count: int) -> "DecoderState":
        """The memory stays whole, so that all steps share one gradient for it."""
        states = [(h[:count], c[:count]) for h, c in self.states]
        return DecoderState(states, self.memory, None if self.feed is None else self.feed[:count])


Step = Callable[[Tensor, DecoderState], tuple[Tensor, DecoderState]]


@recurrence()
def _unrolled(step: Step, embedded: Tensor, mask: Tensor, progress: DecoderState) -> Tensor:
    """Takes a step at each position. The longest sentences come first, so the finished ones drop off the end."""
    outputs = []
    for inputs in real_tokens(embedded, mask).split(mask.sum(0).tolist()):
        if len(inputs) < len(progress.states[0][0]):
            progress = progress.first(len(inputs))
        output, progress = step(inputs, progress)
        outputs.append(output)
    return torch.cat(outputs)


def _every_step(step: Step, embedded: Tensor, progress: DecoderState) -> Tensor:
    outputs = []
    for inputs in embedded.unbind(1):
        output, progress = step(inputs, progress)
        outputs.append(output)
    return torch.stack(outputs, dim=1)


def real_tokens(padded: Tensor, mask: Tensor) -> Tensor:
    """From (B, tokens, width) to (real tokens, width), position by position."""
    return padded.transpose(0, 1)[mask.T]


def _padded(real: Tensor, mask: Tensor) -> Tensor:
    return real.new_zeros(*mask.T.shape, real.shape[1]).index_put((mask.T,), real).transpose(0, 1)


class Plain(nn.Module):
    """No attention: all that it knows of the source is in the states that it starts from (Sutskever et al. 2014)."""

    def __init__(self, spec: Lstm) -> None:
        super().__init__()
        self.layers = Stack.of(spec.units, spec.units, spec.layers, spec.dropout, residual=spec.residual)

    def start(self, encoding: Encoding, mask: Tensor) -> DecoderState:
        return DecoderState(encoding.states)

    def step(self, embedded: Tensor, progress: DecoderState) -> tuple[Tensor, DecoderState]:
        output, states = self.layers.step(embedded, progress.states)
        return output, DecoderState(states)

    def forward(self, embedded: Tensor, mask: Tensor, progress: DecoderState) -> Tensor:
        return real_tokens(self.padded(embedded, progress), mask)

    def padded(self, embedded: Tensor, progress: DecoderState) -> Tensor:
        outputs: Tensor = self.layers(embedded, progress.states)
        return outputs


class Standard(nn.Module):
    """Input feeding: the stack reads `[embedding; a(t-1)]`, and `a = W [h; context]` is the output."""

    def __init__(self, spec: Lstm, width: int) -> None:
        super().__init__()
        self.layers = Stack.of(2 * spec.units, spec.units, spec.layers, spec.dropout, residual=spec.residual)
        self.attention = ATTENTIONS[spec.attention](spec.units, width)
        self.mix = Linear(spec.units + width, spec.units, bias=False)

    def start(self, encoding: Encoding, mask: Tensor) -> DecoderState:
        memory = self.attention.remember(encoding.memory, mask)
        return DecoderState(encoding.states, memory, torch.zeros_like(encoding.states[0][0]))

    def step(self, embedded: Tensor, progress: DecoderState) -> tuple[Tensor, DecoderState]:
        assert progress.feed is not None
        h, states = self.layers.step(torch.cat([embedded, progress.feed], dim=1), progress.states)
        context, weights = self.attention(h, progress.memory)
        output = self.mix(torch.cat([h, context], dim=1))
        return output, DecoderState(states, progress.memory, output, weights)

    def forward(self, embedded: Tensor, mask: Tensor, progress: DecoderState) -> Tensor:
        return _unrolled(self.step, embedded, mask, progress)

    def padded(self, embedded: Tensor, progress: DecoderState) -> Tensor:
        return _every_step(self.step, embedded, progress)


class GnmtDecoder(nn.Module):
    """The bottom layer attends, and every layer reads the context (Wu et al. 2016).

    The upper layers are residual. They read the last step's context, or in `gnmt_v2` this step's.
    """

    def __init__(self, spec: Lstm, width: int) -> None:
        super().__init__()
        units = spec.units
        self.reads_new_context = spec.architecture == "gnmt_v2"
        self.bottom = Layer(units + width, units, spec.dropout)
        self.attention = ATTENTIONS[spec.attention](units, width)
        self.upper = Stack(Layer(units + width, units, spec.dropout, residual=True) for _ in range(spec.layers - 1))

    def start(self, encoding: Encoding, mask: Tensor) -> DecoderState:
        memory = self.attention.remember(encoding.memory, mask)
        return DecoderState(encoding.states, memory, torch.zeros_like(encoding.memory[:, 0]))

    def _attend(self, embedded: Tensor, progress: DecoderState) -> tuple[Tensor, DecoderState]:
        """The bottom layer's step. It gives what the upper layers read: `[its output; a context]`."""
        assert progress.feed is not None
        h, state = self.bottom.step(embedded, progress.states[0], progress.feed)
        context, weights = self.attention(h, progress.memory)
        passed_up = torch.cat([h, context if self.reads_new_context else progress.feed], dim=1)
        return passed_up, DecoderState([state], progress.memory, context, weights)

    def _apart(self, passed_up: Tensor) -> tuple[Tensor, Tensor]:
        units = self.bottom.cell.hidden_size
        return passed_up[..., :units], passed_up[..., units:]

    def step(self, embedded: Tensor, progress: DecoderState) -> tuple[Tensor, DecoderState]:
        passed_up, after = self._attend(embedded, progress)
        output, context = self._apart(passed_up)
        output, states = self.upper.step(output, progress.states[1:], context)
        return output, after._replace(states=after.states + states)

    def forward(self, embedded: Tensor, mask: Tensor, progress: DecoderState) -> Tensor:
        passed_up = _unrolled(self._attend, embedded, mask, progress._replace(states=progress.states[:1]))
        return real_tokens(self._above(_padded(passed_up, mask), progress), mask)

    def padded(self, embedded: Tensor, progress: DecoderState) -> Tensor:
        return self._above(_every_step(self._attend, embedded, progress), progress)

    def _above(self, passed_up: Tensor, progress: DecoderState) -> Tensor:
        below, contexts = self._apart(passed_up)
        outputs: Tensor = self.upper(below, progress.states[1:], contexts)
        return outputs


Decoder = Plain | Standard | GnmtDecoder

_ARCHITECTURES: dict[str, type[Standard | GnmtDecoder]] = {
    "standard": Standard,
    "gnmt": GnmtDecoder,
    "gnmt_v2": GnmtDecoder,
}


def decoder_for(spec: Lstm, width: int) -> Decoder:
    """`width` is the memory's."""
    return Plain(spec) if spec.attention == "none" else _ARCHITECTURES[spec.architecture](spec, width)
