"""One contract for every optimizer."""

import itertools

import pytest
import torch
from helpers import bench_and_recipe, weights

from raybench.optimizers.build import build, held_by
from raybench.optimizers.table import OPTIMIZERS
from raybench.search.problem import Problem
from raybench.training.loop import Training

pytestmark = pytest.mark.parametrize("name", OPTIMIZERS)


def test_a_rate_within_its_range_lowers_the_loss(name, model):
    bench, recipe = bench_and_recipe({"model": model, "optimizers": name, "train.steps": 12})
    training = Training(bench, recipe.with_params({"lr": OPTIMIZERS[name].space["lr"].at(0.7)}))
    before = bench.loss("validation")
    training.advance(12)
    assert bench.loss("validation") < before - 0.005


def test_it_builds_at_the_corners_of_its_space(name):
    method = OPTIMIZERS[name]
    for corner in itertools.product(*(values.values for values in method.space.values())):
        wanted = method.defaults | dict(zip(method.space, corner, strict=True))
        assert held_by(build(name, wanted, [torch.nn.Parameter(torch.ones(2, 2))]), wanted) == wanted


def test_it_resumes_exactly_and_holds_the_sampled_values(name, tmp_path):
    drawn = Problem(OPTIMIZERS[name].space, 1, [9], 9).draw(0)
    bench, recipe = bench_and_recipe({"optimizers": name, "train.schedule": "linear"})
    recipe = recipe.with_params(drawn)
    unbroken = Training(bench, recipe)
    unbroken.advance(4)
    unbroken.save(tmp_path / "paused")
    unbroken.advance(9)
    expected = weights(bench.model)

    resumed = Training(bench, recipe)
    resumed.resume(tmp_path / "paused")
    assert resumed.step == 4
    resumed.advance(9)
    assert torch.equal(weights(bench.model), expected)
    assert resumed.held() == OPTIMIZERS[name].defaults | drawn
