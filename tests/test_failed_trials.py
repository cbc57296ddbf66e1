"""What is recorded of a trial that fails, and what its search pays."""

import pytest
from helpers import run_in_process

from raybench.training.trainer import Trainer

SPEC = {
    "model.vocabulary": "words",
    "optimizers": [{"name": "sgd", "space": {"lr": {"choice": [0.1, 0.2]}}}],
    "strategies": "grid",
    "metrics": "loss",
    "train": {"steps": 12, "batch_size": 4, "evals": 3},
    "search.budget": 2,
}


@pytest.mark.parametrize(("fails_after", "charged"), [(0, 4), (6, 8), (8, 12)])
def test_it_has_the_steps_that_it_trained_and_pays_up_to_the_evaluation_that_it_missed(
    fails_after, charged, monkeypatch, tmp_path
):
    update = Trainer._update

    def failing(training):
        if (training.recipe.hyperparameters["lr"], training.step) == (0.2, fails_after):
            raise ValueError("the tensor is too round")
        update(training)

    monkeypatch.setattr(Trainer, "_update", failing)
    results = run_in_process(tmp_path, SPEC)
    sound, failed = results.trials
    assert (failed.status, failed.steps, failed.charged) == ("failed", fails_after, charged)
    assert (sound.reason, failed.reason) == ("", "ValueError: the tensor is too round")
    assert results.searches[1].charged == 12 + charged


@pytest.mark.parametrize("choices", [[2, 3], [3, 2]])
def test_a_decoding_that_fails_costs_the_same_whether_or_not_another_trained_first(choices, monkeypatch, tmp_path):
    evaluate = Trainer.evaluate

    def failing(training, metrics):
        if training.recipe.generate.max_new_tokens == 3:
            raise ValueError("three is too many")
        return evaluate(training, metrics)

    monkeypatch.setattr(Trainer, "evaluate", failing)
    search = {"objective": "chrf", "budget": 2, "space": {"generate.max_new_tokens": {"choice": choices}}}
    spec = SPEC | {"modes": "full", "optimizers": [{"name": "sgd", "fixed": {"lr": 0.1}}], "search": search}
    results = run_in_process(tmp_path, spec)
    assert sorted((trial.status, trial.charged) for trial in results.trials) == [("completed", 12), ("failed", 12)]
