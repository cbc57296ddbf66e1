"""Real CUDA graphs, against the plain step on the same card. Every test skips without a GPU, and needs nothing else."""

import threading

import pytest
import torch
from helpers import model_and_recipe, weights

from raybench import fast_paths
from raybench.engine.doctor import gains
from raybench.models.families.lstm.model import LstmSeq2Seq
from raybench.spec.resources import Resources
from raybench.training.accelerators import open_accelerator
from raybench.training.graphs import REPLAY
from raybench.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LSTM = {"family": "lstm", "units": 16, "layers": 2, "encoder": "bi", "attention": "scaled_luong", "dropout": 0.3}


def on_card(model=LSTM, **resources):
    accelerator = open_accelerator("cuda", Resources(**resources))
    overrides = {"model": model, "optimizers": [{"name": "sgd", "fixed": {"lr": 0.05}}], "train.evals": 1}
    return *model_and_recipe(overrides, accelerator), accelerator.graphs


def update(loaded, recipe):
    """How far six steps move the weights."""
    trainer = Trainer(loaded, recipe)
    before = weights(loaded.model)
    trainer.train(6)
    return weights(loaded.model) - before


def assert_as_plain(loaded, recipe, tolerance=1e-3):
    found = update(loaded, recipe)
    with fast_paths.turned_off(REPLAY):
        expected = update(loaded, recipe)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("family", ["lstm", "gnmt", "t5", "lora"])
def test_trials_with_dropout_get_the_plain_weights_from_the_same_graphs(family, precision, tiny_t5, tiny_llama, caplog):
    models = {
        "lstm": LSTM,
        "gnmt": LSTM | {"encoder": "gnmt", "architecture": "gnmt_v2", "attention": "normed_bahdanau"},
        "t5": {"family": "t5", "pretrained": str(tiny_t5), "dropout": 0.3},
        "lora": {"family": "causal", "pretrained": str(tiny_llama), "lora": {"rank": 2, "dropout": 0.3}},
    }
    loaded, recipe, graphs = on_card(models[family], precision=precision, micro_batch_tokens=200)
    for seed, smoothing in (1, 0), (2, 0.1), (3, 0.3):
        train = recipe.train.model_copy(update={"label_smoothing": smoothing})
        trial = recipe.model_copy(update={"seed": seed, "train": train})
        assert_as_plain(loaded, trial, 1e-3 if precision == "fp32" else 5e-2)
        loaded.loss("validation")
    assert graphs.path.is_on and 0 < len(graphs) <= 18 and "self-check" not in caplog.text


def test_a_capture_that_cuda_refuses_leaves_the_process_usable(monkeypatch, caplog):
    read = LstmSeq2Seq.read
    with monkeypatch.context() as patch:
        patch.setattr(LstmSeq2Seq, "read", lambda model, source: (source.mask.sum().item(), read(model, source))[1])
        loaded, recipe, graphs = on_card()
        assert_as_plain(loaded, recipe)
    assert caplog.text.count(REPLAY) == 1 and not graphs
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()

    loaded.accelerator.adopt(loaded.model)
    assert_as_plain(loaded, recipe)
    assert graphs.path.is_on


def test_another_thread_may_copy_from_the_card_during_a_capture(monkeypatch):
    loaded, recipe, graphs = on_card()
    checkpoint, copies, read = torch.ones(1000, device="cuda"), [], LstmSeq2Seq.read

    def read_while_copying(model, source):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=lambda: copies.append(checkpoint.cpu()))
            thread.start()
            thread.join()
        return read(model, source)

    monkeypatch.setattr(LstmSeq2Seq, "read", read_while_copying)
    assert_as_plain(loaded, recipe)
    assert graphs.path.is_on and copies and all(copy.sum() == 1000 for copy in copies)


def test_the_graphs_give_their_memory_back():
    loaded, recipe, _ = on_card(LSTM | {"units": 1024})
    update(loaded, recipe)
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    assert loaded.accelerator.release_graphs()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held - weights(loaded.model).nbytes


def test_the_doctor_finds_replay_on():
    paths = {path.name: path for path in gains.of_stand_in("cuda", Resources(), 1).paths}
    assert paths[REPLAY].why_off is None and list(paths[REPLAY].gains) == ["training"]
