"""Every LSTM that can exist, against a plain transcription of its definition."""

import itertools
import math
from collections import Counter

import pytest
import torch
from helpers import CPU
from pydantic import ValidationError
from small_models import tiny_lstm

from raybench.models import decoding
from raybench.models.contract import Padded
from raybench.models.families.lstm import LstmConfig
from raybench.models.families.lstm.layers import Layer
from raybench.models.families.lstm.model import LstmStepper
from raybench.models.vocabulary import END, START
from raybench.spec.model import Generate

SOURCES = [[4, 5], [6, 7, 8, 9, 4], [9], [7, 4, 5]]
TARGETS = [[5, 6, 7, END], [8, END], [9, 4, 4, 6, END], [6, 5, END]]

ATTENTIONS = ["luong", "scaled_luong", "bahdanau", "normed_bahdanau"]
DECODERS = [("none", "standard"), *itertools.product(ATTENTIONS, ["standard", "gnmt", "gnmt_v2"])]
COMBINATIONS = [
    {"encoder": encoder, "attention": attention, "architecture": architecture}
    for encoder in ("uni", "bi", "gnmt")
    for attention, architecture in DECODERS
]
DEPTHS = [
    {"layers": 1, "encoder": "uni", "attention": "none", "reverse_source": True},
    {"layers": 1, "encoder": "uni", "architecture": "gnmt"},
    {"layers": 3, "encoder": "uni", "attention": "none", "residual": True},
    {"layers": 3, "encoder": "gnmt", "residual": True, "reverse_source": True},
    {"layers": 6, "encoder": "bi", "residual": True},
    {"layers": 8, "encoder": "gnmt", "architecture": "gnmt_v2"},
]


def name(section):
    return "-".join(map(str, section.values()))


def padded(rows):
    return Padded.of(rows, CPU.device)


def forced_logits(model, source, target):
    """Of the real tokens, position by position. The longest targets come first."""
    return model.logits(
        model.decoder(model.target_embedding(model.shift_right(target)), target.mask, model.read(source))
    )


def forced(model, source, target):
    """Teacher forcing's logits, for each sentence."""
    order = target.mask.sum(1).argsort(descending=True)
    source, target = (Padded(ids[order], mask[order]) for ids, mask in (source, target))
    logits, sentence = forced_logits(model, source, target), order[target.mask.T.nonzero()[:, 1]]
    return [logits[sentence == index] for index in range(len(order))]


class Definition:
    """One sentence, one token and one gate at a time. `drop` is what dropout does to a layer's input."""

    def __init__(self, model, drop=lambda x: x):
        self.spec, self.w, self.drop = model.config, dict(model.named_parameters()), drop
        self.zeros = torch.zeros(self.spec.units, dtype=torch.float64)

    def cell(self, name, x, h, c):
        w_x, w_h, b = (self.w[f"{name}.cell.{part}"] for part in ("weight_ih", "weight_hh", "bias_ih"))
        i, f, g, o = (w_x @ self.drop(x) + w_h @ h + b).chunk(4)
        c = (f + 1).sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def layer(self, name, vectors, residual=False):
        state, outputs = (self.zeros, self.zeros), []
        for x in vectors:
            state = self.cell(name, x, *state)
            outputs.append(state[0] + x if residual else state[0])
        return outputs, state

    def stack(self, name, vectors, depth, residual):
        states = []
        for index in range(depth):
            vectors, state = self.layer(f"{name}.{index}", vectors, residual and index > 0)
            states.append(state)
        return vectors, states

    def encode(self, source):
        spec = self.spec
        xs = [self.w["source_embedding.weight"][token] for token in (source[::-1] if spec.reverse_source else source)]
        if spec.encoder == "uni":
            return self.stack("encoder.layers", xs, spec.layers, spec.residual)
        if spec.encoder == "bi":
            forwards, ahead = self.stack("encoder.forwards", xs, spec.layers // 2, spec.residual)
            backwards, behind = self.stack("encoder.backwards", xs[::-1], spec.layers // 2, spec.residual)
            memory = [torch.cat(pair) for pair in zip(forwards, backwards[::-1], strict=True)]
            return memory, [state for pair in zip(ahead, behind, strict=True) for state in pair]
        forwards, _ = self.layer("encoder.forwards", xs)
        backwards, behind = self.layer("encoder.backwards", xs[::-1])
        joined = [torch.cat(pair) for pair in zip(forwards, backwards[::-1], strict=True)]
        memory, states = self.stack("encoder.upper", joined, spec.layers - 1, residual=True)
        return memory, [behind, *states]

    def score(self, q, m):
        w = {key.removeprefix("decoder.attention."): value for key, value in self.w.items()}
        k = w["key.weight"] @ m
        match self.spec.attention:
            case "luong":
                return q @ k
            case "scaled_luong":
                return w["gain"] * (q @ k)
            case "bahdanau":
                return w["vector"] @ (k + w["query.weight"] @ q).tanh()
        return w["gain"] * (w["vector"] / w["vector"].norm()) @ (k + w["query.weight"] @ q + w["query.bias"]).tanh()

    def attend(self, q, memory):
        weights = torch.stack([self.score(q, m) for m in memory]).softmax(0)
        return sum(weight * m for weight, m in zip(weights, memory, strict=True))

    def logits(self, source, target):
        spec, (memory, states), rows = self.spec, self.encode(source), []
        a, context = self.zeros, torch.zeros_like(memory[0])
        for token in [START, *target[:-1]]:
            x = self.w["target_embedding.weight"][token]
            if spec.architecture == "standard":
                x = x if spec.attention == "none" else torch.cat([x, a])
                for index in range(spec.layers):
                    states[index] = self.cell(f"decoder.layers.{index}", x, *states[index])
                    x = states[index][0] + (x if spec.residual and index else 0)
                if spec.attention != "none":
                    x = a = self.w["decoder.mix.weight"] @ torch.cat([x, self.attend(x, memory)])
            else:
                states[0] = self.cell("decoder.bottom", torch.cat([x, context]), *states[0])
                x, old, context = states[0][0], context, self.attend(states[0][0], memory)
                for index in range(1, spec.layers):
                    read = torch.cat([x, old if spec.architecture == "gnmt" else context])
                    states[index] = self.cell(f"decoder.upper.{index - 1}", read, *states[index])
                    x = states[index][0] + x
            rows.append(self.w["logits.weight"] @ x)
        return torch.stack(rows)


@pytest.fixture(params=[{"layers": 4} | section for section in COMBINATIONS] + DEPTHS, ids=name)
def deep(request):
    """With weights so large that every part of the model shows in the logits."""
    return tiny_lstm(spread=0.7, **request.param).eval()


def test_the_logits_and_gradients_are_the_definitions(deep):
    deep.loss(padded(SOURCES), padded(TARGETS)).backward()
    logits, gradients = forced(deep, padded(SOURCES), padded(TARGETS)), [p.grad.double() for p in deep.trainable()]

    deep.double().zero_grad()
    expected = list(map(Definition(deep).logits, SOURCES, TARGETS))
    torch.testing.assert_close([rows.double() for rows in logits], expected, rtol=1e-4, atol=1e-5)
    tokens = torch.tensor([token for target in TARGETS for token in target])
    (-torch.cat(expected).log_softmax(1)[range(len(tokens)), tokens].sum()).backward()
    plain = [torch.zeros_like(p) if p.grad is None else p.grad for p in deep.trainable()]
    torch.testing.assert_close(gradients, plain, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_padding_batch_mates_and_later_targets_change_nothing_and_steps_agree(deep):
    source, target = padded(SOURCES), padded(TARGETS)
    logits = forced(deep, source, target)
    close = {"rtol": 1e-4, "atol": 1e-5}

    alone = [forced(deep, padded([s]), padded([t]))[0] for s, t in zip(SOURCES, TARGETS, strict=True)]
    torch.testing.assert_close(alone, logits, **close)
    other_padding = (Padded(ids.masked_fill(~mask, 7), mask) for ids, mask in (source, target))
    torch.testing.assert_close(forced(deep, *other_padding), logits, rtol=0, atol=0)

    # The logits at position 1 are those of the token at 1, and have read only the one before.
    changed = forced(deep, source, padded([[row[0], *[1] * (len(row) - 1)] for row in TARGETS]))
    torch.testing.assert_close([rows[:2] for rows in changed], [rows[:2] for rows in logits], rtol=0, atol=0)
    assert not torch.allclose(changed[0][2], logits[0][2])

    stepper = LstmStepper(deep, source)
    stepped = torch.stack([stepper.step(tokens)[0] for tokens in [torch.full((4,), START), *target.ids.T[:-1]]], 1)
    torch.testing.assert_close([rows[mask] for rows, mask in zip(stepped, target.mask, strict=True)], logits, **close)


@pytest.mark.parametrize("section", COMBINATIONS, ids=name)
def test_it_overfits_a_small_batch(section):
    model, source, target = tiny_lstm(units=16, **section), padded(SOURCES), padded(TARGETS)
    optimizer = torch.optim.Adam(model.trainable(), 0.05, betas=(0.8, 0.9), fused=True)
    for _ in range(150):
        optimizer.zero_grad()
        (loss := model.loss(source, target)).backward()
        if loss < 0.2:  # for all 14 tokens
            break
        optimizer.step()
    assert loss < 0.2
    assert [[*output.ids, END] for output in decoding.generate(model, source, Generate(max_new_tokens=9))] == TARGETS


@pytest.mark.parametrize("section", [*DEPTHS, {"layers": 2, "architecture": "gnmt"}], ids=name)
def test_dropout_acts_on_the_input_of_every_layer_and_nowhere_else(section, monkeypatch):
    model = tiny_lstm(spread=0.7, dropout=0.25, **section).double()
    source, target = padded(SOURCES[:1]), padded(TARGETS[:1])
    assert not torch.equal(forced_logits(model, source, target), forced_logits(model, source, target))
    # A factor in place of the random mask lets the definition follow.
    monkeypatch.setattr("raybench.models.families.lstm.layers.dropout", lambda x, p: x * (1 - p))
    torch.testing.assert_close(
        forced_logits(model, source, target), Definition(model, lambda x: 0.75 * x).logits(SOURCES[0], TARGETS[0])
    )


def test_the_first_weights_are_as_defined():
    normed = dict(tiny_lstm(units=64, attention="normed_bahdanau").named_parameters())
    assert normed.pop("decoder.attention.gain").item() == pytest.approx(math.sqrt(1 / 64))
    assert tiny_lstm(attention="scaled_luong").decoder.attention.gain == 1
    for key, weight in normed.items():
        if "bias_hh" in key:
            assert weight.tolist() == [0] * 64 + [1] * 64 + [0] * 128 and not weight.requires_grad
        elif "bias" in key:
            assert not weight.any() and weight.requires_grad
        else:
            assert -0.1 <= weight.min() < -0.08 and 0.08 < weight.max() <= 0.1


def test_exactly_the_listed_combinations_exist():
    def exists(section):
        try:
            return bool(LstmConfig(**section))
        except ValidationError:
            return False

    keys = {"encoder": ["uni", "bi", "gnmt"], "attention": ["none", *ATTENTIONS]}
    keys["architecture"] = ["standard", "gnmt", "gnmt_v2"]
    everything = [dict(zip(keys, values, strict=True)) for values in itertools.product(*keys.values())]
    assert list(filter(exists, everything)) == COMBINATIONS
    assert [layers for layers in range(1, 5) if exists({"encoder": "bi", "layers": layers})] == [2, 4]
    assert [layers for layers in range(1, 5) if exists({"encoder": "gnmt", "layers": layers})] == [2, 3, 4]


def test_training_computes_only_what_it_needs():
    model, calls, stepped = tiny_lstm(layers=3, encoder="gnmt", architecture="gnmt_v2"), Counter(), {}

    def counting(key, step):
        return lambda inputs, *rest: stepped.setdefault(key, []).append(len(inputs)) or step(inputs, *rest)

    for key, module in model.named_modules():
        module.register_forward_hook(lambda *_, key=key: calls.update([key]))
        if isinstance(module, Layer):
            module.step = counting(key, module.step)
    model.decoder.register_forward_hook(lambda _, __, outputs: calls.update(scored=len(outputs)))
    model.loss(padded(SOURCES), padded(TARGETS))
    assert calls["scored"] == 14 and calls["decoder.attention.key"] == 1
    # Every other layer is one fused call.
    assert stepped == {"decoder.bottom": [4, 4, 3, 2, 1]}
