"""Neither the number of workers nor the size of the memory changes a training."""

import copy

import pytest
import torch
from helpers import CPU, model_and_recipe
from process_groups import UNEVEN, in_process_group, outcome

from raybench.errors import BadSpec
from raybench.spec.resources import Resources
from raybench.training.accelerators import Accelerator, open_accelerator
from raybench.training.trainer import Trainer

LSTM = {"family": "lstm", "units": 16, "layers": 2, "encoder": "bi", "attention": "scaled_luong"}


def cramped(model_and_data, most_rows):
    """Runs out of memory at more rows, but only at every other call, so that an attempt fails with work half done."""
    failures = []

    def limited(method):
        calls = []

        def call(source, *arguments):
            calls.append(len(source.ids))
            if len(source.ids) > most_rows and len(calls) % 2 == 0:
                failures.append((method.__name__, model_and_data.model.training))
                raise torch.OutOfMemoryError
            return method(source, *arguments)

        return call

    model_and_data.model.loss, model_and_data.model.stepper = (
        limited(model_and_data.model.loss),
        limited(model_and_data.model.stepper),
    )
    return failures


def member(rank, models):
    accelerator = open_accelerator("cpu", Resources(micro_batch_tokens=70), rank, 2)
    found = {"agreed": [accelerator.broadcast(rank == 0), accelerator.broadcast(rank == 1)]}
    for model in models:
        model_and_data, recipe = model_and_recipe(UNEVEN | {"model": model | {"dropout": 0}}, accelerator)
        failures = cramped(model_and_data, 1) if rank else []
        found["lora" if "lora" in model else model["family"]] = outcome(model_and_data, recipe)
        found["failures"] = failures

    model_and_data, recipe = model_and_recipe(UNEVEN | {"model": LSTM | {"dropout": 0.3}}, accelerator)
    paused = Trainer(model_and_data, recipe)
    paused.train(4)
    state = copy.deepcopy(paused.state_dict())
    found["resumed"], found["unbroken"] = outcome(model_and_data, recipe, state), outcome(model_and_data, recipe)

    everywhere, once, nowhere = parameters = [torch.nn.Parameter(torch.ones(2, 3).T) for _ in range(3)]
    (everywhere * torch.arange(6).view(3, 2) + (once if rank else 0)).sum().backward()
    accelerator.all_reduce_gradients(parameters)
    return found | {"gradients": [everywhere.grad, once.grad, nowhere.grad]}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, tiny_t5):
    """Rank 1 alone runs out of memory."""
    t5 = {"family": "t5", "pretrained": str(tiny_t5)}
    return in_process_group(
        tmp_path_factory.mktemp("ranks"), member, [LSTM, t5, t5 | {"lora": {"rank": 2, "alpha": 2}}]
    )


def test_two_workers_train_the_adapter_of_one(ranks, tiny_t5):
    model = {"pretrained": str(tiny_t5), "dropout": 0, "lora": {"rank": 2, "alpha": 2}}
    alone = outcome(*model_and_recipe(UNEVEN | {"model": model}))
    torch.testing.assert_close(ranks[0]["lora"], alone, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ranks[0]["lora"], ranks[1]["lora"], rtol=0, atol=0)


def test_two_workers_give_the_training_of_one(ranks, model):
    alone = outcome(*model_and_recipe(UNEVEN | {"model": model | {"dropout": 0}}))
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
    model_and_data, recipe = model_and_recipe(overrides, Accelerator(CPU.device, micro_batch_tokens=60))
    failures = cramped(model_and_data, 1)
    torch.testing.assert_close(
        outcome(model_and_data, recipe), outcome(*model_and_recipe(overrides)), rtol=1e-4, atol=1e-5
    )
    assert set(failures) == {("loss", True), ("loss", False), ("stepper", False)}


def test_an_example_that_does_not_fit_is_refused():
    model_and_data, recipe = model_and_recipe(UNEVEN)
    cramped(model_and_data, 0)
    with pytest.raises(BadSpec, match=r"training on one example of \d+ tokens needs more memory.*max_source_tokens"):
        Trainer(model_and_data, recipe).train(2)


def test_every_micro_batch_shows_progress():
    model_and_data, recipe = model_and_recipe(UNEVEN, accelerator := Accelerator(CPU.device, micro_batch_tokens=1))
    signs = []
    accelerator.on_progress = lambda: signs.append(None)
    training = Trainer(model_and_data, recipe)
    training.train(1)
    training.evaluate(recipe.metrics)
    assert len(signs) == 3 * 7  # trained, scored and decoded


def test_a_cpu_refuses_bf16():
    with pytest.raises(BadSpec, match=r"resources\.precision.*auto or fp32"):
        open_accelerator("cpu", Resources(precision="bf16"))
