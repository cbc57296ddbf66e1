"""raybench's side, without Ray."""

import tempfile
from pathlib import Path

import torch

from raybench.models.contract import Ids
from raybench.models.cpu import matmul
from raybench.models.vocabulary import END
from raybench.spec.model import Generate
from raybench.training import checkpoints
from raybench.training.model_and_data import ModelAndData, generate
from raybench.training.trainer import Trainer
from versus import work
from versus.turns import Turns, clock
from versus.work import Batches, Setting


def train(turns: Turns, setting: Setting, wanted: Batches) -> None:
    """It is given a round's examples, and draws its own random batches from them."""
    training = Trainer(*work.open_bench(setting.spec_for(wanted), setting))
    training.loaded.examples = dict(training.loaded.examples)  # fixed shapes are still chosen from the whole corpus
    for index, batches in enumerate(work.rounds_of_batches(setting, wanted)):
        training.loaded.examples["train"] = [example for batch in batches for example in batch]  # type: ignore[assignment]
        training.step = 1000 * index * len(batches)  # the start of another epoch, so it takes each example once
        if index:
            turns.begin()
        training.train(training.step + len(batches))
        if index:
            turns.rate(work.TRAINING, work.target_tokens(batches))
    turns.note_memory()
    if not wanted.grouped:
        _time_a_checkpoint(turns, training)


def train_with_mkl(turns: Turns, setting: Setting, wanted: Batches) -> None:
    """What is left of the lead where oneDNN is no faster, as on Intel's CPUs."""
    matmul.ONEDNN = False
    train(turns, setting, wanted)


def _time_a_checkpoint(turns: Turns, training: Trainer) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "checkpoint"
        started = clock()
        checkpoints.save(training.state_dict(), path)
        saved = clock()
        training.load_state_dict(checkpoints.load(path) or {})
        turns.figures["seconds to write a checkpoint"].append(saved - started)
        turns.figures["seconds to read it"].append(clock() - saved)


def _decode(
    turns: Turns, model_and_data: ModelAndData, sources: list[Ids], most: int, ways: dict[str, tuple[int, int]]
) -> None:
    for name, (width, penalty) in ways.items():
        settings = Generate(method="beam", beam_width=width, length_penalty=penalty) if width > 1 else Generate()
        turns.begin()
        texts = generate(
            model_and_data.model,
            sources,
            settings.model_copy(update={"max_new_tokens": most}),
            model_and_data.accelerator,
        )
        turns.decoded(name, [text.text for text in texts])


def decode_t5(turns: Turns, setting: Setting) -> None:
    model_and_data, _ = work.open_bench(setting.t5("flores", 64), setting)
    warm_up, *rounds = work.test_rounds(setting)
    generate(model_and_data.model, warm_up, Generate(max_new_tokens=8), model_and_data.accelerator)
    for sources in rounds:
        _decode(turns, model_and_data, sources, work.MOST_NEW_TOKENS, work.T5_DECODINGS)
    turns.note_memory()


def lstm(turns: Turns, setting: Setting) -> None:
    training = Trainer(*work.open_bench(setting.lstm(), setting))
    training.train(2)
    for _ in range(work.ROUNDS):
        turns.begin()
        before = training.tokens
        training.train(training.step + work.LSTM_STEPS)
        turns.rate(work.TRAINING, training.tokens - before)
    work.forbid(training.model.logits, END)
    sources = [example.source for example in training.loaded.examples["test"]][: setting.lstm_sentences]
    for _ in range(work.ROUNDS):
        _decode(turns, training.loaded, sources, work.LSTM_OUTPUT, work.DECODINGS)
    turns.note_memory()
    turns.figures["million parameters"].append(sum(weight.numel() for weight in training.parameters) / 1e6)


def products_alone(turns: Turns, setting: Setting, wanted: Batches) -> None:
    """A T5 step's three matmuls for each weight matrix, on real tokens, with every operand laid out beforehand."""
    network = work.open_bench(setting.t5(wanted.corpus, wanted.size), setting)[0].model.get_submodule("network")
    for batches in work.rounds_of_batches(setting, wanted)[1:]:
        turns.begin()
        sources, targets = sum(len(e.source) for batch in batches for e in batch), work.target_tokens(batches)
        for library, multiply in (("torch's own", torch.nn.functional.linear), ("the faster", matmul.matmul)):
            seconds = 0.0
            for name, layer in network.named_modules():
                if isinstance(layer, torch.nn.Linear):
                    of_source = name.startswith("encoder") or name.endswith(("EncDecAttention.k", "EncDecAttention.v"))
                    for weight in layer.weight.detach().split(2048):
                        inputs, gradient = (torch.ones(sources if of_source else targets, n) for n in weight.T.shape)
                        pairs = [(inputs, weight), (gradient, weight.T), (gradient.T.contiguous(), inputs.T)]
                        started = clock()
                        for pair in pairs:
                            multiply(*pair)
                        seconds += clock() - started
            turns.figures[f"{work.TRAINING}, {library}"].append(targets / seconds)
