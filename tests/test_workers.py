"""Neither the number of workers nor the size of the memory changes a training."""

import copy

import pytest
import torch
from helpers import CPU, bench_and_recipe
from teams import UNEVEN, in_team, outcome

from raybench.errors import BadSpec
from raybench.spec.resources import Resources
from raybench.training.devices import Place, open_place
from raybench.training.loop import Training

LSTM = {"family": "lstm", "units": 16, "layers": 2, "encoder": "bi", "attention": "scaled_luong"}


def cramped(bench, most_rows):
    """Runs out of memory at more rows, but only at every other call, so that an attempt fails with work half done."""
    failures = []

    def limited(method):
        calls = []

        def call(source, *arguments):
            calls.append(len(source.ids))
            if len(source.ids) > most_rows and len(calls) % 2 == 0:
                failures.append((method.__name__, bench.model.training))
                raise torch.OutOfMemoryError
            return method(source, *arguments)

        return call

    bench.model.loss, bench.model.stepper = limited(bench.model.loss), limited(bench.model.stepper)
    return failures


def member(rank, models):
    place = open_place("cpu", Resources(micro_batch_tokens=70), rank, 2)
    found = {"agreed": [place.agree(rank == 0), place.agree(rank == 1)]}
    for model in models:
        bench, recipe = bench_and_recipe(UNEVEN | {"model": model | {"dropout": 0}}, place)
        failures = cramped(bench, 1) if rank else []
        found[model["family"]] = outcome(bench, recipe)
        found["failures"] = failures

    bench, recipe = bench_and_recipe(UNEVEN | {"model": LSTM | {"dropout": 0.3}}, place)
    paused = Training(bench, recipe)
    paused.advance(4)
    state = copy.deepcopy(paused.state())
    found["resumed"], found["unbroken"] = outcome(bench, recipe, state), outcome(bench, recipe)

    everywhere, once, nowhere = parameters = [torch.nn.Parameter(torch.ones(2, 3).T) for _ in range(3)]
    (everywhere * torch.arange(6).view(3, 2) + (once if rank else 0)).sum().backward()
    place.add_up_gradients(parameters)
    return found | {"gradients": [everywhere.grad, once.grad, nowhere.grad]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, tiny_t5):
    """Rank 1 alone runs out of memory."""
    return in_team(tmp_path_factory.mktemp("team"), member, [LSTM, {"family": "t5", "pretrained": str(tiny_t5)}])


def test_two_workers_give_the_training_of_one(ranks, model):
    alone = outcome(*bench_and_recipe(UNEVEN | {"model": model | {"dropout": 0}}))
    first, second = (rank[model["family"]] for rank in ranks)
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert ranks[1]["failures"]


def test_two_workers_resume_bit_for_bit(ranks):
    torch.testing.assert_close(ranks[1]["resumed"], ranks[0]["unbroken"], rtol=0, atol=0)


def test_a_weight_has_a_gradient_if_any_worker_gave_it_one(ranks):
    for rank in ranks:
        torch.testing.assert_close(rank["gradients"], [2.0 * torch.arange(6).view(3, 2), torch.ones(3, 2), None])


def test_all_take_the_first_workers_decision(ranks):
    assert [rank["agreed"] for rank in ranks] == [[True, False]] * 2


def test_running_out_of_memory_counts_nothing_twice(model):
    overrides = UNEVEN | {"model": model | {"dropout": 0}}
    bench, recipe = bench_and_recipe(overrides, Place(CPU.device, micro_batch_tokens=60))
    failures = cramped(bench, 1)
    torch.testing.assert_close(outcome(bench, recipe), outcome(*bench_and_recipe(overrides)), rtol=1e-4, atol=1e-5)
    assert set(failures) == {("loss", True), ("loss", False), ("stepper", False)}


def test_an_example_that_does_not_fit_is_refused():
    bench, recipe = bench_and_recipe(UNEVEN)
    cramped(bench, 0)
    with pytest.raises(BadSpec, match=r"training on one example of \d+ tokens needs more memory.*max_source_tokens"):
        Training(bench, recipe).advance(2)


def test_every_micro_batch_shows_progress():
    bench, recipe = bench_and_recipe(UNEVEN, place := Place(CPU.device, micro_batch_tokens=1))
    signs = []
    place.on_progress = lambda: signs.append(None)
    training = Training(bench, recipe)
    training.advance(1)
    training.evaluate(recipe.metrics)
    assert len(signs) == 3 * 7  # trained, scored and decoded


def test_a_cpu_refuses_bf16():
    with pytest.raises(BadSpec, match=r"resources\.precision.*auto or fp32"):
        open_place("cpu", Resources(precision="bf16"))
