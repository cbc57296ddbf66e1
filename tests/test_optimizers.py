"""One contract for every optimizer, and then what is special to some."""

import itertools

import pytest
import torch
from helpers import CPU, model_and_recipe, weights

from raybench.models.contract import Padded
from raybench.optimizers.build import held_by
from raybench.optimizers.registry import OPTIMIZERS
from raybench.search.problem import Problem
from raybench.training import checkpoints
from raybench.training.finals import run_final
from raybench.training.probe import OptimizerProbe
from raybench.training.trainer import Trainer

every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
SMALL = {"data.limit.train": 24}  # gd reads it all at each step


@every_optimizer
def test_a_rate_within_its_range_lowers_the_loss(name, model):
    model_and_data, recipe = model_and_recipe(SMALL | {"model": model, "optimizers": name, "train.steps": 40})
    training = Trainer(
        model_and_data, recipe.with_params({"lr": OPTIMIZERS[name].space["lr"].at(0.5 if name == "prodigy" else 0.7)})
    )
    before = training.evaluate(recipe.metrics[:1]).scores["loss"]
    for step in range(10, 41, 10):
        training.train(step)
        if training.evaluate(recipe.metrics[:1]).scores["loss"] < before - 0.02:
            return
    pytest.fail("the loss didn't fall")


@every_optimizer
def test_it_builds_and_steps_at_the_corners_of_its_space(name):
    method = OPTIMIZERS[name]
    for corner in itertools.product(*(values.values for values in method.space.values())):
        wanted = method.defaults | dict(zip(method.space, corner, strict=True))
        probe = OptimizerProbe(method, wanted).steps(1, 2)
        assert held_by(probe.optimizer, wanted) == wanted
        assert (
            all(weight.isfinite().all() and not torch.all(weight == 1) for weight in probe.weights) or name == "prodigy"
        )


@every_optimizer
def test_it_resumes_exactly_and_a_final_holds_the_sampled_values(name, model, tmp_path):
    drawn = Problem(OPTIMIZERS[name].space, 1, [9], 9).draw(0)
    train = {"steps": 14, "batch_size": 4, "evals": 2, "schedule": "linear"}
    model_and_data, recipe = model_and_recipe(
        SMALL | {"model": model, "optimizers": name, "train": train, "metrics": []}
    )
    recipe = recipe.with_params(drawn)
    unbroken = Trainer(model_and_data, recipe)
    unbroken.train(12)  # past SOAP's first new basis
    checkpoints.save(unbroken.state_dict(), tmp_path / "paused")
    unbroken.train(14)
    expected, last = weights(model_and_data.model), unbroken.evaluate(recipe.metrics)

    resumed = Trainer(model_and_data, recipe)
    resumed.load_state_dict(checkpoints.load(tmp_path / "paused"))
    assert resumed.step == 12
    resumed.evaluate(recipe.metrics)
    resumed.train(14)
    assert torch.equal(weights(model_and_data.model), expected)

    final, _ = run_final(model_and_data, recipe)
    assert final.curve[-1].scores == last.scores != {}
    assert final.hyperparameters == resumed.read_hyperparameters() == OPTIMIZERS[name].defaults | drawn


@every_optimizer
def test_an_absurd_rate_diverges_and_raises_nothing(name):
    model_and_data, recipe = model_and_recipe(SMALL | {"optimizers": name, "train.steps": 14, "train.evals": 1})
    final, _ = run_final(model_and_data, recipe.with_params({"lr": 1e30}))
    # These two bound their own steps, whatever the rate.
    assert final.curve[-1].diverged or name in ("adabound", "adafactor")


def test_no_two_optimizers_are_the_same_in_disguise():
    def end(name):
        probe = OptimizerProbe(OPTIMIZERS[name], OPTIMIZERS[name].defaults | {"lr": 0.01})
        for number, scale in enumerate([1, 1, 1e-3, 1e-3, 1e-3, 1e-3, 1e-3]):
            torch.manual_seed(number)
            for weight in probe.weights:
                weight.grad = scale * torch.randn_like(weight)
            probe.optimizer.step()
        return tuple(probe.weights[0].flatten().tolist())

    names = OPTIMIZERS.keys() - {"gd"}
    assert len(set(map(end, names))) == len(names)


def test_gd_steps_down_the_whole_training_splits_gradient():
    model_and_data, recipe = model_and_recipe(SMALL | {"optimizers": "gd", "model.dropout": 0, "train.clip": 0})
    training = Trainer(model_and_data, recipe)
    loss = model_and_data.model.loss(
        *(Padded.of(side, CPU.device) for side in zip(*model_and_data.examples["train"], strict=True))
    )
    gradients = torch.autograd.grad(loss / 24, training.parameters)
    expected = [p.detach() - 1e-3 * g for p, g in zip(training.parameters, gradients, strict=True)]
    training.train(1)
    torch.testing.assert_close([p.detach() for p in training.parameters], expected, rtol=0, atol=1e-7)


def test_muon_leaves_embeddings_norms_and_the_output_layer_to_adamw(model):
    model_and_data, recipe = model_and_recipe({"model": model, "optimizers": "muon"})
    muon, adamw = (set(group["params"]) for group in Trainer(model_and_data, recipe).optimizer.param_groups)
    outer = ("embed", "shared", "relative_attention_bias", "norm", "logits", "lm_head", "bias", "gain")
    for name, parameter in model_and_data.model.named_parameters():
        if parameter.requires_grad:
            assert (parameter in adamw) == any(word in name for word in outer) != (parameter in muon), name


def test_schedule_free_is_scored_and_handed_over_at_its_average():
    overrides = {"optimizers": [{"name": "schedule_free_adamw", "fixed": {"lr": 0.03}}], "train.evals": 1}
    model_and_data, recipe = model_and_recipe(overrides)
    training = Trainer(model_and_data, recipe)
    training.train(9)
    at_training_point = model_and_data.loss("validation")
    training.optimizer.eval()
    averaged = model_and_data.loss("validation")
    final, _ = run_final(model_and_data, recipe)
    assert final.validation["loss"] == model_and_data.loss("validation") == averaged != at_training_point


def test_muon_is_torchs_own_but_for_its_precision():
    ours = OptimizerProbe(OPTIMIZERS["muon"], OPTIMIZERS["muon"].defaults | {"lr": 0.1}).steps(1)
    matrix = torch.nn.Parameter(torch.ones(8, 32))
    matrix.grad = ours.weights[0].grad
    torch.optim.Muon([matrix], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    assert 0 < (ours.weights[0] - matrix).norm() < 0.05 * (matrix - 1).norm()
