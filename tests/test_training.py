import gc
import itertools
import math
import weakref

import pytest
import torch
from helpers import CPU, model_and_recipe, weights
from hypothesis import given
from hypothesis import strategies as st

from raybench.models.contract import Example, Padded
from raybench.spec.train import TrainConfig
from raybench.training import checkpoints
from raybench.training.accelerators import Accelerator
from raybench.training.batches import batch_at, micro_batches
from raybench.training.finals import run_final
from raybench.training.schedules import learning_rate_factor
from raybench.training.trainer import Trainer

examples = st.lists(st.builds(Example, *[st.lists(st.just(1), min_size=1, max_size=30)] * 2), min_size=1, max_size=8)


def padded_tokens(piece):
    return len(piece) * (max(len(e.source) for e in piece) + max(len(e.target) for e in piece))


@given(examples, st.integers(0, 60), st.integers(1, 300))
def test_micro_batches_are_the_cheapest_cut_of_the_sorted_batch(batch, overhead, most):
    def fits(pieces):
        return all(len(piece) == 1 or padded_tokens(piece) <= most for piece in pieces)

    def cost(pieces):
        return sum(padded_tokens(piece) + overhead for piece in pieces)

    ordered = sorted(batch, key=lambda e: len(e.source) + len(e.target))
    every_cut = [
        [ordered[start:end] for start, end in itertools.pairwise([0, *cuts, len(batch)])]
        for count in range(len(batch))
        for cuts in itertools.combinations(range(1, len(batch)), count)
    ]
    pieces = micro_batches(batch, overhead, most)
    assert sorted(example for piece in pieces for example in piece) == sorted(batch)
    assert fits(pieces) and cost(pieces) == min(map(cost, filter(fits, every_cut)))


def test_an_epoch_has_each_example_once_in_an_order_of_its_own():
    def epoch(seed, number):
        return [item for step in range(4) for item in batch_at(range(25), 8, seed, 4 * number + step)]

    assert sorted(epoch(1, 0)) == sorted(epoch(1, 1)) == list(range(25))
    assert epoch(1, 1) != epoch(1, 0) != epoch(2, 0)


def test_micro_batches_give_the_whole_batchs_gradient(model):
    overrides = {
        "model": model | {"dropout": 0},
        "train.batch_size": 24,
        "train.clip": 0,
        "optimizers": "sgd",
    }
    model_and_data, recipe = model_and_recipe(overrides, Accelerator(CPU.device, micro_batch_tokens=100))
    batch = batch_at(model_and_data.examples["train"], 24, recipe.seed, 0)
    assert len(list(model_and_data.pieces(batch))) > 3
    Trainer(model_and_data, recipe).train(1)
    in_pieces = [parameter.grad for parameter in model_and_data.model.trainable()]

    model_and_data.model.reset(recipe.seed)
    loss = model_and_data.model.loss(*(Padded.of(side, CPU.device) for side in zip(*batch, strict=True)))
    count = 24 if model["family"] == "lstm" else sum(len(example.target) for example in batch)
    whole = torch.autograd.grad(loss / count, model_and_data.model.trainable())
    torch.testing.assert_close(in_pieces, list(whole), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("pause", [8, 17])
def test_an_interrupted_training_equals_an_unbroken_one(model, pause, tmp_path):
    train = {"steps": 24, "batch_size": 8, "evals": 3, "schedule": "cosine", "warmup_steps": 3}
    overrides = {"model": model | {"dropout": 0.3}, "train": train}
    model_and_data, recipe = model_and_recipe(overrides)
    unbroken = Trainer(model_and_data, recipe)
    unbroken.train(pause)
    checkpoints.save(unbroken.state_dict(), tmp_path / "paused")
    unbroken.evaluate(recipe.metrics)
    unbroken.train(24)

    torch.manual_seed(12345)
    resumed = Trainer(*model_and_recipe(overrides))
    resumed.load_state_dict(checkpoints.load(tmp_path / "paused"))
    assert resumed.step == pause
    resumed.train(24)
    assert torch.equal(weights(resumed.model), weights(unbroken.model))
    one, other = (training.evaluate(recipe.metrics) for training in (resumed, unbroken))
    assert (one.train_loss, one.scores) == (other.train_loss, other.scores)

    without_dropout = Trainer(*model_and_recipe(overrides | {"model": model | {"dropout": 0}}))
    without_dropout.train(24)
    assert not torch.equal(weights(without_dropout.model), weights(unbroken.model))


def test_a_torn_checkpoint_is_not_loaded(tmp_path):
    training = Trainer(*model_and_recipe({}))
    training.train(2)
    checkpoints.save(training.state_dict(), path := tmp_path / "torn")
    path.write_bytes(path.read_bytes()[:-10])
    assert checkpoints.load(path) is None


def test_a_step_of_sgd_is_the_scheduled_rate_times_the_clipped_gradient():
    overrides = {
        "optimizers": [{"name": "sgd", "fixed": {"lr": 2}}],
        "train.clip": 0.01,
        "train.warmup_steps": 4,
    }
    training = Trainer(*model_and_recipe(overrides))
    before = weights(training.model)
    training.train(1)
    assert (weights(training.model) - before).norm() == pytest.approx(2 / 4 * 0.01, rel=1e-3)


def test_schedules_follow_their_formulas():
    def shares(**train):
        return [learning_rate_factor(TrainConfig(**train), step, 6) for step in range(6)]

    assert shares(warmup_steps=2) == [0.5, 1, 1, 1, 1, 1]
    assert shares(schedule="linear", warmup_steps=2) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert shares(warmup_ratio=0.2) == shares(warmup_steps=2)
    assert shares(schedule="warmup", warmup_ratio=0) == [1] * 6
    assert shares(schedule="cosine") == pytest.approx([math.cos(math.pi * step / 12) ** 2 for step in range(6)])


def test_trainings_that_warm_up_for_a_share_of_different_lengths_are_never_shared():
    _, steady = model_and_recipe({"train.warmup_steps": 2})
    _, by_ratio = model_and_recipe({"train.warmup_steps": 2, "train.warmup_ratio": 0.5})
    assert steady.training == steady.with_length(4).training
    assert by_ratio.training != by_ratio.with_length(4).training


@pytest.mark.parametrize("lr", [1e3, 1e38])
@pytest.mark.parametrize("objective", ["loss", "bleu"])
def test_a_diverged_training_ends_itself(lr, objective):
    overrides = {"optimizers": [{"name": "sgd", "fixed": {"lr": lr}}], "search.objective": objective}
    final, _ = run_final(*model_and_recipe(overrides))
    assert final.curve[-1].diverged and final.curve[-1].step <= 3 and not final.test


def test_a_final_is_tested_at_its_best_validation_checkpoint():
    overrides = {"data.limit.train": 4, "train.steps": 90, "optimizers.adam.fixed.lr": 0.03}  # overfits
    model_and_data, recipe = model_and_recipe(overrides)
    final, _ = run_final(model_and_data, recipe)
    assert final.best_step == min(final.curve, key=lambda e: e.scores["loss"]).step < 90
    assert all(evaluation.scores.keys() == {"loss", "bleu"} for evaluation in final.curve)
    Trainer(model_and_data, recipe).train(final.best_step)
    assert final.test["loss"] == model_and_data.loss("test")


def test_warm_ups_default_to_a_tenth():
    assert [learning_rate_factor(TrainConfig(schedule="warmup"), step, 40) for step in (0, 3, 39)] == [0.25, 1, 1]
    assert [learning_rate_factor(TrainConfig(schedule="inverse_sqrt"), step, 40) for step in (1, 3, 15)] == [
        0.5,
        1,
        0.5,
    ]


@pytest.mark.parametrize(
    ("schedule", "halves_at"),
    [("luong234", [9000, 10000, 11000]), ("luong5", range(7200, 12000, 1200)), ("luong10", range(6600, 12000, 600))],
)
def test_the_luong_decays(schedule, halves_at):
    train = TrainConfig(schedule=schedule)
    for step in range(12000):
        assert learning_rate_factor(train, step, 12000) == 0.5 ** sum(step >= at for at in halves_at)


def test_the_rate_rises_at_each_plateau_whether_or_not_the_training_is_paused(tmp_path):
    train = {"steps": 20, "batch_size": 4, "evals": 20, "schedule": "raise_on_plateau", "raise_after": 2, "clip": 0.01}
    overrides = {"data.limit.train": 4, "optimizers": [{"name": "sgd", "fixed": {"lr": 100}}], "train": train}
    training = Trainer(*model_and_recipe(overrides))
    best, stalls, rate = math.inf, 0, 100
    for step in range(1, 21):
        before = weights(training.model)
        training.train(step)
        assert (weights(training.model) - before).norm() == pytest.approx(rate * 0.01, rel=1e-3)
        loss = training.evaluate(training.recipe.metrics[:1]).scores["loss"]
        best, stalls = min(best, loss), 0 if loss < best else stalls + 1
        if stalls == 2:
            rate, stalls = rate + 50, 0
        if step == 11:
            checkpoints.save(training.state_dict(), tmp_path / "paused")
    assert rate >= 200

    resumed = Trainer(*model_and_recipe(overrides))
    resumed.load_state_dict(checkpoints.load(tmp_path / "paused"))
    resumed.train(20)
    assert torch.equal(weights(resumed.model), weights(training.model))


def test_label_smoothing_reaches_the_training_loss_alone(model):
    def first_step(smoothing):
        overrides = {"model": model | {"dropout": 0}, "train.label_smoothing": smoothing, "train.clip": 0}
        model_and_data, recipe = model_and_recipe(overrides)
        training = Trainer(model_and_data, recipe)
        untrained = training.evaluate(recipe.metrics[:1]).scores
        training.train(1)
        return untrained, torch.cat([parameter.grad.flatten() for parameter in training.parameters])

    (plain, none), (smoothed, some), (_, more) = map(first_step, (0, 0.2, 0.4))
    assert plain == smoothed and not torch.allclose(none, some)
    torch.testing.assert_close(some, (none + more) / 2)  # the loss is linear in the smoothing


def test_saved_tensors_are_freed_without_a_garbage_collection(tmp_path):
    weights = torch.ones(4)
    storage = weakref.ref(weights.untyped_storage())
    gc.disable()
    try:
        checkpoints.save({"weights": [weights]}, tmp_path / "state")
        del weights
        assert storage() is None
    finally:
        gc.enable()
