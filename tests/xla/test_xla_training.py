"""The loop on XLA, against the same loop on a plain CPU."""

from contextlib import contextmanager

import pytest
import torch
from helpers import CPU, model_and_recipe, save_tiny_model
from small_causal import save_causal
from small_models import tiny_lstm
from torch.utils._pytree import tree_map

from raybench.models import registry as models
from raybench.models.contract import Example
from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training import checkpoints
from raybench.training.accelerators import open_accelerator
from raybench.training.accelerators.xla.monitor import compiles, read_backs
from raybench.training.finals import run_final
from raybench.training.model_and_data import ModelAndData
from raybench.training.shapes import BatchShape, filled_sources, filled_targets
from raybench.training.trainer import Trainer

# 120 pairs in batches of 22: four chips can't share those evenly, and an epoch ends on a batch of 10.
SHORT = {
    "train.batch_size": 22,
    "train.steps": 7,
    "train.evals": 2,
    "optimizers.adam.fixed.lr": 0.02,
    "metrics": "loss",
}
# Adam's steps would hide a gradient's scale.
SGD = {"train.batch_size": 22, "optimizers": [{"name": "sgd", "fixed": {"lr": 0.1}}], "metrics": "loss"}


@contextmanager
def unchanged(*counts):
    before = [count() for count in counts]
    yield
    assert [count() for count in counts] == before


def same_weights(one, other):
    on_host = [
        torch.cat([p.detach().cpu().flatten() for p in model_and_data.model.parameters()])
        for model_and_data in (one, other)
    ]
    torch.testing.assert_close(*on_host, rtol=0, atol=2e-4)


def test_a_final_has_the_cpus_losses_and_saves_a_model_for_a_cpu(xla, small, tmp_path, monkeypatch):
    family = small["model"]["family"]
    if family == "t5":
        monkeypatch.undo()  # so packing has to pass its self-check
    (model_and_data, recipe), (plain, _) = model_and_recipe(small | SHORT, xla), model_and_recipe(small | SHORT)
    (ours, _), (theirs, _) = run_final(model_and_data, recipe), run_final(plain, recipe)
    assert model_and_data.batcher.packing.is_on == (family != "lstm")
    assert theirs.curve[1].train_loss < theirs.curve[0].train_loss
    for one, other in zip(ours.curve, theirs.curve, strict=True):
        assert one.train_loss == pytest.approx(other.train_loss, rel=1e-5)
        assert one.scores == pytest.approx(other.scores, rel=1e-5)
    assert ours.test == pytest.approx(theirs.test, rel=1e-5)
    assert ours.hyperparameters == theirs.hyperparameters
    assert model_and_data.model.device.type == "xla" and len(model_and_data.model.trainable()) == len(
        plain.model.trainable()
    )

    for name, saved in (("xla", model_and_data), ("cpu", plain)):
        models.save(saved.model, recipe.model, recipe.generate, [], tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").stat().st_size for name in ("xla", "cpu")}) == 1  # tied
    loaded = ModelAndData(recipe.model, model_and_data.dataset, CPU, models.load(tmp_path / "xla")[0])
    assert loaded.loss("test") == pytest.approx(ours.test["loss"], rel=1e-5)


def test_further_steps_and_other_values_compile_nothing_and_no_step_reads_back(xla, small):
    (model_and_data, recipe), (plain, _) = model_and_recipe(small | SHORT, xla), model_and_recipe(small | SHORT)
    first = Trainer(model_and_data, recipe)
    first.train(6)  # an epoch
    first.evaluate(recipe.metrics)
    with unchanged(compiles, read_backs):
        first.train(14)

    others = [  # torch-xla builds a 0 or a 1 into its program, and merges numbers that are equal
        {"lr": 0.01, "beta1": 0.8, "beta2": 0.8, "eps": 0.01, "weight_decay": 0.1, "train.clip": 0.1},
        {
            "lr": 1.0,
            "beta1": 0.0,
            "eps": 1.0,
            "train.clip": 0,
            "train.label_smoothing": 0.2,
            "train.schedule": "cosine",
        },
    ]
    for params in others:
        with unchanged(compiles):
            ours, theirs = (Trainer(one, recipe.with_params(params)) for one in (model_and_data, plain))
            with unchanged(read_backs):
                ours.train(4)
            theirs.train(4)
            one, other = ours.evaluate(recipe.metrics), theirs.evaluate(recipe.metrics)
        assert (one.train_loss, one.scores["loss"]) == pytest.approx((other.train_loss, other.scores["loss"]), rel=1e-5)
        assert ours.read_hyperparameters() == theirs.read_hyperparameters() != first.read_hyperparameters()


def test_a_checkpoint_goes_to_a_cpu_and_back(xla, small, tmp_path):
    (model_and_data, recipe), (plain, _) = model_and_recipe(small | SHORT, xla), model_and_recipe(small | SHORT)
    Trainer(model_and_data, recipe).train(6)
    for until, one in ((2, model_and_data), (4, plain), (6, model_and_data)):
        training = Trainer(one, recipe)
        if until > 2:
            training.load_state_dict(checkpoints.load(tmp_path / "checkpoint"))
            # The first copy of a checkpoint's weights to the device may be a program of its own.
            one.accelerator.synchronize()
        assert training.step == until - 2
        before = compiles()
        with unchanged(read_backs):
            training.train(until)
        # torch-xla treats a weight of one number, as this attention's gain, apart. Its first resumed update is new.
        assert compiles() - before <= (until == 6 and recipe.model.family == "lstm")
        checkpoints.save(training.state_dict(), tmp_path / "checkpoint")
    Trainer(plain, recipe).train(6)
    same_weights(model_and_data, plain)


def test_dropout_depends_on_the_seed_and_the_step_alone(xla, tiny_t5, tmp_path):
    overrides = SHORT | {"model": {"pretrained": str(tiny_t5), "dropout": 0.3}, "train.batch_size": 120}
    model_and_data, recipe = model_and_recipe(overrides, xla)
    recipe = recipe.with_params({"lr": 0.0}).model_copy(update={"steps": 2})  # so only the masks change the loss

    def loss_of_step(training):
        training.train(training.step + 1)
        return training.state_dict()["interval"][0][0]

    unbroken = Trainer(model_and_data, recipe)
    first = loss_of_step(unbroken)
    checkpoints.save(unbroken.state_dict(), tmp_path / "checkpoint")
    with unchanged(compiles):
        second = loss_of_step(unbroken)
    resumed = Trainer(model_and_data, recipe)
    resumed.load_state_dict(checkpoints.load(tmp_path / "checkpoint"))
    assert loss_of_step(resumed) == second != pytest.approx(first, rel=1e-5)


def test_micro_batches_and_the_padded_loss_match_the_cpus(xla, chips, tiny_t5):
    model = {"pretrained": str(tiny_t5), "dropout": 0, "max_target_tokens": 40}
    overrides = SGD | {"model": model, "train.loss_on_padding": True}
    tight = open_accelerator("tpu", Resources(workers=chips, micro_batch_tokens=600 // chips))
    (model_and_data, recipe), (plain, _) = model_and_recipe(overrides, tight), model_and_recipe(overrides)
    for one in (model_and_data, plain):
        Trainer(one, recipe).train(2)
    assert len(list(model_and_data.pieces(model_and_data.with_loss_padding(model_and_data.examples["train"][:22])))) > 1
    same_weights(model_and_data, plain)


@pytest.mark.parametrize(
    "section",
    [
        {"encoder": "uni", "attention": "none", "reverse_source": True},
        {"encoder": "bi", "attention": "luong"},
        {"encoder": "gnmt", "attention": "bahdanau", "architecture": "gnmt"},
        {"encoder": "uni", "attention": "normed_bahdanau", "architecture": "gnmt_v2"},
    ],
)
def test_every_part_of_the_lstm_gives_the_cpus_gradients_without_reading_back(xla, section):
    section = section | {"layers": 2, "max_source_tokens": 4, "max_target_tokens": 4, "spread": 1}
    batch = [Example([4, 5], [7, 8, 3]), Example([6, 7, 8], [3]), Example([5], [4, 3])]
    sources, targets = zip(*batch, strict=True)
    filled = filled_sources(sources, BatchShape(4, 4, 4)), filled_targets(targets, BatchShape(4, 4, 4))
    model, plain = xla.adopt(tiny_lstm(**section)), tiny_lstm(**section)
    with unchanged(read_backs):
        for one, accelerator in ((model, xla), (plain, CPU)):
            accelerator.begin_batch(one)
            (loss := one.loss(*tree_map(accelerator.to_device, filled))).backward()
            accelerator.end_micro_batch(loss)
    torch.testing.assert_close([w.grad.cpu() for w in model.trainable()], [w.grad for w in plain.trainable()])


def check_trains_and_decodes_as_on_a_cpu(xla, model, settings):
    overrides = SGD | {"model": model, "metrics": "bleu"}
    (model_and_data, recipe), (plain, _) = model_and_recipe(overrides, xla), model_and_recipe(overrides)
    for training in (Trainer(model_and_data, recipe), Trainer(plain, recipe)):
        with unchanged(read_backs):
            training.train(2)
    same_weights(model_and_data, plain)
    assert model_and_data.score("test", recipe.metrics, settings)[1] == plain.score("test", recipe.metrics, settings)[1]


def test_bart_trains_and_decodes_as_on_a_cpu(xla, one_chip, tmp_path):
    model = {"pretrained": str(save_tiny_model(tmp_path, "bart")), "dropout": 0}
    check_trains_and_decodes_as_on_a_cpu(xla, model, Generate(method="sample", max_new_tokens=6))


@pytest.mark.parametrize(("kind", "keys"), [("gpt2", {"lora": {"rank": 2}}), ("mistral", {})])
def test_other_causal_models_train_and_decode_as_on_a_cpu(xla, one_chip, kind, keys, tmp_path):
    """Mistral's sliding window is shorter than the texts, so the library makes the masks."""
    model = {"family": "causal", "pretrained": str(save_causal(tmp_path, kind)), "dropout": 0} | keys
    check_trains_and_decodes_as_on_a_cpu(xla, model, Generate(method="beam", beam_width=2, max_new_tokens=3))


def test_bf16_changes_the_training_loss_a_little_and_not_the_weights_type(xla, one_chip, small):
    model_and_data, recipe = model_and_recipe(small | SHORT, open_accelerator("tpu", Resources(precision="bf16")))
    trainings = Trainer(model_and_data, recipe), Trainer(model_and_recipe(small | SHORT)[0], recipe)
    for training in trainings:
        training.train(2)
    ours, theirs = (training.state_dict()["interval"][0][0] for training in trainings)
    assert abs(ours / theirs - 1) < 1e-2
    # The loss of a new model is nearly that of a uniform guess in any precision. Its first moments show the rounding.
    ours, theirs = (
        torch.cat([state["exp_avg"].cpu().flatten() for state in training.optimizer.state.values()])
        for training in trainings
    )
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 1e-1
    assert {weight.dtype for weight in model_and_data.model.parameters()} == {torch.float32}
