"""Replaying the step, with a recorder that has a CUDA graph's semantics. tests/test_gpu.py has the real graphs."""

import pytest
import torch
from graph_recorder import Recorder, operations_of_a_step
from helpers import model_and_recipe, save_tiny_model, weights

from raybench import fast_paths
from raybench.models.contract import Padded, PaddedBatch
from raybench.models.cpu import dropout
from raybench.models.families.lstm.model import LstmSeq2Seq
from raybench.training import graphs
from raybench.training.accelerators.replaying import Replaying
from raybench.training.graphs import REPLAY
from raybench.training.trainer import Trainer

LSTM = {"family": "lstm", "units": 8, "layers": 1, "encoder": "uni", "dropout": 0.3, "max_train_tokens": 4}
LSTM |= {"vocabulary": "words", "max_target_tokens": 4}  # each operation is recorded in Python, so steps are few


@pytest.fixture(autouse=True)
def dropout_as_on_a_card(monkeypatch):
    """The CPU's own reads a random number back."""
    monkeypatch.setattr(
        dropout, "_mask", lambda shape, dropped: torch.dropout(torch.ones(shape), dropped / 2**16, True)
    )


@pytest.fixture
def families(tiny_t5, tiny_llama):
    return {
        "lstm": LSTM | {"layers": 2, "encoder": "bi", "attention": "scaled_luong"},
        "gnmt": LSTM | {"layers": 2, "encoder": "gnmt", "architecture": "gnmt_v2", "attention": "normed_bahdanau"},
        "t5": {"family": "t5", "pretrained": str(tiny_t5), "dropout": 0.3},
        "lora": {"family": "causal", "pretrained": str(tiny_llama), "lora": {"rank": 2, "dropout": 0.3}},
    }


def loaded_with(model=LSTM, kind=Replaying):
    accelerator = kind(torch.device("cpu"), Recorder())
    return *model_and_recipe({"model": model}, accelerator), accelerator.graphs


def trained(loaded, recipe, steps=3, prepare=lambda trainer: None):
    """The weights and the summed loss."""
    trainer = Trainer(loaded, recipe.model_copy(update={"grid": [100]}))
    prepare(trainer)
    trainer.train(steps)
    return weights(loaded.model), trainer._interval_loss


def assert_as_plain(loaded, recipe, **options):
    found = trained(loaded, recipe, **options)
    with fast_paths.turned_off(REPLAY):
        torch.testing.assert_close(found, trained(loaded, recipe, **options), rtol=1e-4, atol=1e-5)


def changed(recipe, seed=1, optimizer="sgd", **train):
    other = {"seed": seed, "optimizer": optimizer, "hyperparameters": {"lr": 0.05}}
    return recipe.model_copy(update=other | {"train": recipe.train.model_copy(update=train)})


@pytest.mark.parametrize("family", ["lstm", "gnmt", "t5", "lora"])
def test_trial_after_trial_gets_the_plain_weights_from_the_same_graphs(family, families, caplog):
    loaded, recipe, step_graphs = loaded_with(families[family])
    recorder = step_graphs.recorder
    assert_as_plain(loaded, changed(recipe, label_smoothing=0.1))
    assert recorder.replays == 3 + recorder.captures
    loaded.loss("validation")
    assert_as_plain(loaded, changed(recipe, seed=2, label_smoothing=0.3, clip=0.1))
    assert recorder.replays == 6 + recorder.captures
    assert recorder.captures == len(step_graphs) < 6 and step_graphs.path.is_on and not caplog.text


@pytest.mark.parametrize(("cap", "replayed"), [(1, 2), (2, 4)])
def test_micro_batches_add_up_whether_they_are_replayed_or_past_the_cap(cap, replayed, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", cap)
    loaded, _, step_graphs = loaded_with()
    model, accelerator = loaded.model.train(), loaded.accelerator

    def loss_and_gradients():
        model.zero_grad()
        torch.manual_seed(0)
        total = 0
        for first, width in enumerate([2, 3, 3, 2], 4):
            side = Padded.of([list(range(first, first + width)), [first]], accelerator.device)
            total = total + accelerator.forward_backward(model, PaddedBatch(side, side), first, 0.0)
        return total, [weight.grad for weight in model.trainable()]

    found = loss_and_gradients()
    assert len(step_graphs) == cap and step_graphs.recorder.replays == cap + replayed
    with fast_paths.turned_off(REPLAY):
        torch.testing.assert_close(found, loss_and_gradients())


def test_a_step_that_captures_has_the_masks_of_one_that_replays():
    loaded, recipe, step_graphs = loaded_with()
    capturing, captures = trained(loaded, recipe), step_graphs.recorder.captures
    torch.manual_seed(123)
    torch.testing.assert_close(trained(loaded, recipe), capturing, rtol=0, atol=0)
    assert step_graphs.recorder.captures == captures > 0


def test_autocast_casts_the_current_weights_at_each_replay(families):
    class Bf16(Replaying):
        tolerance = fast_paths.BF16

        def training_precision(self, model):
            return torch.autocast("cpu", torch.bfloat16)

    loaded, recipe, step_graphs = loaded_with(families["t5"], kind=Bf16)
    assert_as_plain(loaded, changed(recipe), steps=4)
    assert step_graphs.path.is_on and step_graphs.recorder.captures < 4


def test_another_adapter_gets_graphs_of_its_own(families):
    loaded, recipe, step_graphs = loaded_with(families["lora"])
    trained(loaded, recipe, steps=1)
    lora = loaded.spec.lora.model_copy(update={"alpha": 50, "dropout": 0.1})
    assert loaded.switch_to(loaded.spec.model_copy(update={"lora": lora})) and not step_graphs
    assert_as_plain(loaded, changed(recipe), steps=2)
    assert step_graphs.path.is_on


def test_a_small_part_of_a_split_is_evaluated_without_filler_rows(families):
    loaded, recipe, _ = loaded_with(families["t5"])
    trained(loaded, recipe, steps=1)
    assert loaded.batcher.packing.is_on
    shapes = []
    loaded.model.network.lm_head.register_forward_hook(lambda _, inputs, logits: shapes.append(logits.shape[:2]))
    [(_, tokens)] = loaded.summed_losses("test", [slice(1)])
    assert shapes == [(1, tokens)]


def test_an_unused_weight_gets_no_gradient():
    loaded, recipe, step_graphs = loaded_with()
    loaded.model.unused = torch.nn.Parameter(torch.ones(3))
    trained(loaded, recipe, steps=2)
    assert step_graphs.path.is_on and loaded.model.unused.grad is None


def test_an_optimizer_may_keep_its_gradients():
    def with_the_last_gradient(trainer):
        last = {}

        def step():
            for weight in trainer.parameters:
                weight.data.sub_(weight.grad + last.get(weight, 0), alpha=0.05)
                last[weight] = weight.grad

        trainer.optimizer.step = step

    loaded, recipe, _ = loaded_with()
    assert_as_plain(loaded, recipe, prepare=with_the_last_gradient)


def test_an_optimizer_that_replaces_the_weights_trains_plainly_and_the_next_is_replayed():
    def rebinding(trainer):
        def step():
            for weight in trainer.parameters:
                weight.data = weight.data - 0.05 * weight.grad

        trainer.optimizer.step = step

    loaded, recipe, step_graphs = loaded_with()
    assert_as_plain(loaded, recipe, steps=6, prepare=rebinding)
    assert step_graphs.recorder.captures == 4
    assert_as_plain(loaded, changed(recipe), steps=1)
    assert step_graphs.recorder.captures == 5


def _does_nothing(monkeypatch, recorder):
    monkeypatch.setattr(recorder, "capture", lambda work: lambda: None)


def _has_other_masks(monkeypatch, recorder):
    def capture(work):
        replay = Recorder().capture(work)
        return lambda: (torch.rand(1), replay())

    monkeypatch.setattr(recorder, "capture", capture)


def _reads_back(monkeypatch, recorder):
    read = LstmSeq2Seq.read
    monkeypatch.setattr(LstmSeq2Seq, "read", lambda model, source: (source.mask.sum().item(), read(model, source))[1])


def _fills_the_card(monkeypatch, recorder):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.nn.Parameter, "new_empty", refuse, raising=False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_does_nothing, "its results differ"),
        (_has_other_masks, "its results differ"),
        (_reads_back, "not permitted when capturing"),
        (_fills_the_card, "Memory is short"),
    ],
)
def test_a_broken_graph_is_reported_once_and_training_goes_on_plainly(fault, message, monkeypatch, caplog):
    loaded, recipe, step_graphs = loaded_with()
    fault(monkeypatch, step_graphs.recorder)
    assert_as_plain(loaded, changed(recipe), steps=2)
    trained(loaded, recipe, steps=1)
    assert [message in record.message for record in caplog.records] == [True]
    assert not step_graphs and not {status.name: status.on for status in fast_paths.record()}[REPLAY]


def test_the_graphs_give_way_before_a_trainings_micro_batches_shrink(monkeypatch, caplog):
    def full_card(*_):
        raise torch.OutOfMemoryError

    loaded, recipe, step_graphs = loaded_with()
    monkeypatch.setattr(graphs, "_accumulate", full_card)
    assert_as_plain(loaded, recipe, steps=1)
    assert not step_graphs and "without replaying" in caplog.text and "Micro-batches" not in caplog.text


@pytest.mark.parametrize("rows_beside_graphs", [8, 0])
def test_an_evaluation_shrinks_before_the_graphs_give_way(rows_beside_graphs, monkeypatch):
    loaded, recipe, step_graphs = loaded_with()
    trained(loaded, recipe, steps=1)
    expected, loss = loaded.loss("validation"), LstmSeq2Seq.loss

    def cramped(model, source, *arguments):
        if step_graphs and len(source.ids) > rows_beside_graphs:
            raise torch.OutOfMemoryError
        return loss(model, source, *arguments)

    monkeypatch.setattr(LstmSeq2Seq, "loss", cramped)
    assert loaded.loss("validation") == pytest.approx(expected)
    assert loaded._evaluation_limit.tokens < loaded.accelerator.micro_batch_tokens
    assert step_graphs.path.is_on == bool(rows_beside_graphs)


def test_a_diverged_trial_leaves_replay_on_for_the_next(caplog):
    loaded, recipe, step_graphs = loaded_with()
    trained(loaded, recipe, steps=1, prepare=lambda trainer: trainer.parameters[0].data.fill_(torch.nan))
    assert not step_graphs
    trained(loaded, recipe, steps=1)
    assert step_graphs.path.is_on and not caplog.text


def test_python_that_a_graph_would_freeze_is_never_captured(families, tmp_path):
    loaded, recipe, step_graphs = loaded_with()
    trained(loaded, recipe, steps=1)
    calls = []
    loaded.model.logits.register_forward_hook(lambda *_: calls.append(1))
    trained(loaded, recipe)
    assert len(calls) == 3 and not step_graphs

    loaded, _, _ = loaded_with()
    loaded.model.__class__ = type("Mine", (LstmSeq2Seq,), {})
    assert "own class" in graphs.why_not_replayed(loaded.model)
    loaded.accelerator.adopt(loaded.model)
    assert not loaded.accelerator.fixed_shapes

    bart = loaded_with({"family": "t5", "pretrained": str(save_tiny_model(tmp_path, "bart"))})[0].model
    assert graphs.why_not_replayed(bart) is None
    bart.network.config.decoder_layerdrop = 0.1
    assert "layers" in graphs.why_not_replayed(bart)

    llama = loaded_with(families["lora"])[0].model
    llama.set_gradient_checkpointing(True)
    assert "checkpointing" in graphs.why_not_replayed(llama)


@pytest.mark.parametrize("family", ["lstm", "t5", "lora"])
def test_the_host_issues_a_tenth_of_a_steps_operations_and_reads_nothing_back(family, families):
    loaded, recipe, _ = loaded_with(families[family])
    trainer = Trainer(loaded, recipe)
    replayed = operations_of_a_step(trainer)
    with fast_paths.turned_off(REPLAY):
        plain = operations_of_a_step(trainer)
    print(f"{family}: {plain['operations']} operations plainly, and {replayed['operations']} with replay")
    assert replayed["operations"] < min(50, plain["operations"] / 10)
    assert replayed["reads"] == plain["reads"] == 0
