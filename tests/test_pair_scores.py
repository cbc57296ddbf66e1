"""A final's scores by text pair, against bootstraps that score each resampled corpus anew."""

import random

import numpy as np
import pytest
import sacrebleu
import torch
from helpers import model_and_recipe
from process_groups import in_process_group
from sacrebleu.significance import PairedTest

from raybench.metrics import sacre
from raybench.metrics.texts import Texts
from raybench.report.statistics import bootstrap_interval
from raybench.spec.resources import Resources
from raybench.training.accelerators import open_accelerator
from raybench.training.finals import run_final
from raybench.training.pair_scores import MOST_BLOCKS

METRICS = {
    "bleu": (lambda texts: sacre.bleu(texts, False, None, "exp"), sacrebleu.BLEU),
    "chrf": (lambda texts: sacre.chrf(texts, False), sacrebleu.CHRF),
    "ter": (lambda texts: sacre.ter(texts, False), sacrebleu.TER),
}


def noisy_copies(pairs):
    """References of uneven length, and outputs with a share of wrong words that differs from pair to pair."""
    dice = random.Random(0)
    words = [f"w{index}" for index in range(200)]
    references = [dice.choices(words, k=dice.randint(4, 14)) for _ in range(pairs)]
    outputs = []
    for reference in references:
        wrong = dice.uniform(0, 0.5)
        outputs.append([dice.choice(words) if dice.random() < wrong else word for word in reference])
    return list(map(" ".join, outputs)), list(map(" ".join, references))


def texts_of(outputs, references):
    return Texts(outputs, [[reference] for reference in references], "de", [""] * len(outputs), lambda: None)


def half_width(differences):
    _, low, high = bootstrap_interval(0.0, [list(differences)])
    return (high - low) / 2


@pytest.mark.parametrize("name", METRICS)
def test_the_interval_is_as_wide_as_that_of_sacrebleus_paired_bootstrap(name):
    ours, theirs = METRICS[name]
    outputs, references = noisy_copies(150)
    # The references' own score is the same on any resample, so the gap to them varies as the outputs' score does.
    systems = [("references", references), ("outputs", outputs)]
    _, results = PairedTest(systems, {name: theirs(references=[references])}, None, test_type="bs", n_samples=1000)()
    [(perfect, noisy)] = [scores for column, scores in results.items() if column != "System"]

    scores = [ours(texts_of(system, references)) for _, system in systems]
    assert [score.value for score in scores] == pytest.approx([perfect.score, noisy.score])
    differences = np.subtract(*(score.pseudo_values() for score in scores))
    assert half_width(differences) == pytest.approx(noisy.ci, rel=0.1)


@pytest.mark.parametrize("name", METRICS)
def test_one_pair_has_a_finite_score(name):
    assert np.isfinite(METRICS[name][0](texts_of(*noisy_copies(1))).pseudo_values()).all()


def losses_pair_by_pair(loaded):
    """The summed loss and the target tokens of each test pair, in a batch of its own."""
    sums = []
    with torch.no_grad():
        for example in loaded.examples["test"]:
            sums.append((loaded.model.loss(*loaded.accelerator.pad([example])).item(), len(example.target)))
    return np.array(sums).T


@pytest.mark.parametrize(("pairs", "tolerance"), [(MOST_BLOCKS, 0.1), (2 * MOST_BLOCKS, 0.25)])
def test_the_gap_in_loss_varies_as_in_a_plain_bootstrap_over_pairs(pairs, tolerance):
    finals, sums = [], []
    for lr in (0.003, 0.05):
        overrides = {"data.limit.test": pairs, "metrics": "loss", "train.evals": 1, "optimizers.adam.fixed.lr": lr}
        loaded, recipe = model_and_recipe(overrides)
        finals.append(run_final(loaded, recipe)[0])
        totals, tokens = losses_pair_by_pair(loaded)
        sums.append(totals)
        assert finals[-1].test["loss"] == pytest.approx(totals.sum() / tokens.sum())

    resamples = np.random.default_rng(1).integers(pairs, size=(4000, pairs))
    gaps = np.subtract(*sums)[resamples].sum(axis=1) / tokens[resamples].sum(axis=1)
    low, high = np.quantile(gaps, [0.025, 0.975])
    differences = np.subtract(*(final.by_pair["test"].blocks["loss"] for final in finals))
    assert (len(differences), finals[0].by_pair["test"].pairs) == (MOST_BLOCKS, pairs)
    assert differences.mean() == pytest.approx(finals[0].test["loss"] - finals[1].test["loss"], rel=1e-4)
    assert half_width(differences) == pytest.approx((high - low) / 2, rel=tolerance)


def blocks_of(rank, workers):
    accelerator = open_accelerator("cpu", Resources(), rank, workers)
    overrides = {"model.dropout": 0, "train": {"steps": 2, "batch_size": 8, "evals": 1}, "metrics": "chrf"}
    overrides["data.limit"] = {"train": 16, "validation": 3, "test": MOST_BLOCKS + 3}  # blocks of one pair and of two
    final, _ = run_final(*model_and_recipe(overrides, accelerator))
    return {split: scores.blocks for split, scores in final.by_pair.items()}


def test_two_workers_give_the_scores_by_pair_of_one(tmp_path):
    first, second = in_process_group(tmp_path, blocks_of, 2)
    assert first == second and first["test"].keys() == {"loss", "chrf"}
    torch.testing.assert_close(first, blocks_of(0, 1), rtol=1e-4, atol=1e-4)
