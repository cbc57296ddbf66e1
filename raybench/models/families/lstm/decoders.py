"""The decoders, which turn the embeddings of the previous tokens into the vectors that the output layer reads.

Each has three ways to run:
- `step` reads one token of each sentence, for generation.
- `forward` reads whole targets, sorted longest first, and returns (real tokens, H) in time-major order. Only the
  layers whose input depends on their own attention run step by step.
- `padded` reads whole targets and returns (B, tokens, H). Finding the real tokens would make an accelerator wait.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raybench.models.cpu.linear import Linear, recurrence
from raybench.models.families.lstm.attention import ATTENTIONS, Memory
from raybench.models.families.lstm.config import LstmConfig
from raybench.models.families.lstm.encoders import Encoding
from raybench.models.families.lstm.layers import Layer, LstmState, Stack


class DecoderState(NamedTuple):
    """The state that a decoder carries from one step to the next, with a row for each sentence."""

    states: list[LstmState]
    memory: Memory | None = None
    feed: Tensor | None = None  # the last step's attention output, which is part of the next input
    attention: Tensor | None = None  # the last step's weights, (B, source tokens)

    def keep(self, rows: Tensor) -> "DecoderState":
        states = [(h.index_select(0, rows), c.index_select(0, rows)) for h, c in self.states]
        if self.memory is None or self.feed is None:
            return DecoderState(states)
        return DecoderState(states, self.memory.keep(rows), self.feed.index_select(0, rows))

    def first(self, count: int) -> "DecoderState":
        """Keeps the first `count` rows. The memory stays whole, so that all steps share one gradient for it."""
        states = [(h[:count], c[:count]) for h, c in self.states]
        return DecoderState(states, self.memory, None if self.feed is None else self.feed[:count])


DecoderStep = Callable[[Tensor, DecoderState], tuple[Tensor, DecoderState]]


@recurrence()
def _unroll_real_tokens(step: DecoderStep, embedded: Tensor, mask: Tensor, decoder_state: DecoderState) -> Tensor:
    """Takes a step at each position. The longest sentences come first, so the finished ones drop off the end."""
    outputs = []
    for inputs in real_tokens(embedded, mask).split(mask.sum(0).tolist()):
        if len(inputs) < len(decoder_state.states[0][0]):
            decoder_state = decoder_state.first(len(inputs))
        output, decoder_state = step(inputs, decoder_state)
        outputs.append(output)
    return torch.cat(outputs)


def _unroll_padded(step: DecoderStep, embedded: Tensor, decoder_state: DecoderState) -> Tensor:
    outputs = []
    for inputs in embedded.unbind(1):
        output, decoder_state = step(inputs, decoder_state)
        outputs.append(output)
    return torch.stack(outputs, dim=1)


def real_tokens(padded: Tensor, mask: Tensor) -> Tensor:
    """Drops the padding of (B, tokens, width), and returns (real tokens, width) in time-major order."""
    return padded.transpose(0, 1)[mask.T]


def _padded(real: Tensor, mask: Tensor) -> Tensor:
    """Undoes `real_tokens`, with zeros as padding."""
    return real.new_zeros(*mask.T.shape, real.shape[1]).index_put((mask.T,), real).transpose(0, 1)


class PlainDecoder(nn.Module):
    """A decoder without attention, which knows the source only by its first states (Sutskever et al. 2014)."""

    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        self.layers = Stack.of(config.units, config.units, config.layers, config.dropout, residual=config.residual)

    def start(self, encoding: Encoding, mask: Tensor) -> DecoderState:
        return DecoderState(encoding.states)

    def step(self, embedded: Tensor, decoder_state: DecoderState) -> tuple[Tensor, DecoderState]:
        output, states = self.layers.step(embedded, decoder_state.states)
        return output, DecoderState(states)

    def forward(self, embedded: Tensor, mask: Tensor, decoder_state: DecoderState) -> Tensor:
        return real_tokens(self.padded(embedded, decoder_state), mask)

    def padded(self, embedded: Tensor, decoder_state: DecoderState) -> Tensor:
        outputs: Tensor = self.layers(embedded, decoder_state.states)
        return outputs


class StandardDecoder(nn.Module):
    """A decoder with input feeding. It reads `[embedding; a(t-1)]`, and outputs `a = W [h; context]`."""

    def __init__(self, config: LstmConfig, width: int) -> None:
        super().__init__()
        self.layers = Stack.of(2 * config.units, config.units, config.layers, config.dropout, residual=config.residual)
        self.attention = ATTENTIONS[config.attention](config.units, width)
        self.mix = Linear(config.units + width, config.units, bias=False)

    def start(self, encoding: Encoding, mask: Tensor) -> DecoderState:
        memory = self.attention.memory_of(encoding.memory, mask)
        return DecoderState(encoding.states, memory, torch.zeros_like(encoding.states[0][0]))

    def step(self, embedded: Tensor, decoder_state: DecoderState) -> tuple[Tensor, DecoderState]:
        assert decoder_state.feed is not None
        h, states = self.layers.step(torch.cat([embedded, decoder_state.feed], dim=1), decoder_state.states)
        context, weights = self.attention(h, decoder_state.memory)
        output = self.mix(torch.cat([h, context], dim=1))
        return output, DecoderState(states, decoder_state.memory, output, weights)

    def forward(self, embedded: Tensor, mask: Tensor, decoder_state: DecoderState) -> Tensor:
        return _unroll_real_tokens(self.step, embedded, mask, decoder_state)

    def padded(self, embedded: Tensor, decoder_state: DecoderState) -> Tensor:
        return _unroll_padded(self.step, embedded, decoder_state)


class GnmtDecoder(nn.Module):
    """The bottom layer attends, and every layer reads the context (Wu et al. 2016).

    The upper layers are residual. They read the last step's context, or in `gnmt_v2` this step's.
    """

    def __init__(self, config: LstmConfig, width: int) -> None:
        super().__init__()
        units = config.units
        self.reads_new_context = config.architecture == "gnmt_v2"
        self.bottom = Layer(units + width, units, config.dropout)
        self.attention = ATTENTIONS[config.attention](units, width)
        self.upper = Stack(Layer(units + width, units, config.dropout, residual=True) for _ in range(config.layers - 1))

    def start(self, encoding: Encoding, mask: Tensor) -> DecoderState:
        memory = self.attention.memory_of(encoding.memory, mask)
        return DecoderState(encoding.states, memory, torch.zeros_like(encoding.memory[:, 0]))

    def _attend(self, embedded: Tensor, decoder_state: DecoderState) -> tuple[Tensor, DecoderState]:
        """Takes the bottom layer's step, and returns what the upper layers read: `[output; context]`."""
        assert decoder_state.feed is not None
        h, state = self.bottom.step(embedded, decoder_state.states[0], decoder_state.feed)
        context, weights = self.attention(h, decoder_state.memory)
        passed_up = torch.cat([h, context if self.reads_new_context else decoder_state.feed], dim=1)
        return passed_up, DecoderState([state], decoder_state.memory, context, weights)

    def _split(self, passed_up: Tensor) -> tuple[Tensor, Tensor]:
        units = self.bottom.cell.hidden_size
        return passed_up[..., :units], passed_up[..., units:]

    def step(self, embedded: Tensor, decoder_state: DecoderState) -> tuple[Tensor, DecoderState]:
        passed_up, after = self._attend(embedded, decoder_state)
        output, context = self._split(passed_up)
        output, states = self.upper.step(output, decoder_state.states[1:], context)
        return output, after._replace(states=after.states + states)

    def forward(self, embedded: Tensor, mask: Tensor, decoder_state: DecoderState) -> Tensor:
        passed_up = _unroll_real_tokens(
            self._attend, embedded, mask, decoder_state._replace(states=decoder_state.states[:1])
        )
        return real_tokens(self._upper_layers(_padded(passed_up, mask), decoder_state), mask)

    def padded(self, embedded: Tensor, decoder_state: DecoderState) -> Tensor:
        return self._upper_layers(_unroll_padded(self._attend, embedded, decoder_state), decoder_state)

    def _upper_layers(self, passed_up: Tensor, decoder_state: DecoderState) -> Tensor:
        below, contexts = self._split(passed_up)
        outputs: Tensor = self.upper(below, decoder_state.states[1:], contexts)
        return outputs


Decoder = PlainDecoder | StandardDecoder | GnmtDecoder

_ARCHITECTURES: dict[str, type[StandardDecoder | GnmtDecoder]] = {
    "standard": StandardDecoder,
    "gnmt": GnmtDecoder,
    "gnmt_v2": GnmtDecoder,
}


def decoder_for(config: LstmConfig, width: int) -> Decoder:
    """Builds the config's decoder. `width` is the size of the encoder's outputs."""
    if config.attention == "none":
        return PlainDecoder(config)
    return _ARCHITECTURES[config.architecture](config, width)
