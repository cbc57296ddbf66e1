"""A metric that is a plain function of the user's."""

import re
import statistics
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, command, run_in_process

import raybench
from raybench.engine.plan import prepare
from raybench.spec import loading

MANUAL = (Path(__file__).parent.parent / "docs/extending.md").read_text("utf-8")
OUTPUTS, REFERENCES = ["a b c", ""], ["a b d e", "f"]


def missed(outputs, references):
    return [len(set(right.split()) - set(output.split())) for output, right in zip(outputs, references, strict=True)]


def test_the_manuals_function_is_an_objective_and_is_never_mixed_with_its_next_version(tmp_path):
    [code] = re.findall(r"```python\n(def missed_words.*?)```", MANUAL, re.S)
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "spec.yaml").write_text("metrics: [{name: missed, class: mine.py:missed_words}]")
    changes = {"search.objective": "missed", "train.evals": 2, "strategies": "random", "search.budget": 2}
    changes |= {"metrics": [metric.model_dump() for metric in loading.load(tmp_path / "spec.yaml").metrics]}
    changes |= {"train.steps": 40, "optimizers.adam.space.lr": {"log": [3e-2, 1e-1]}}
    journal = run_in_process(tmp_path / "out", changes)

    results = raybench.load_results(tmp_path / "out")
    objectives = [trial.objective for trial in results.trials]
    assert not journal.start.maximize and results.searches[-1].objective == min(objectives) < max(objectives)
    final = results.final_of(results.searches[-1])
    pairs = raybench.evaluate(results.best_model(), TINY["data"]).outputs
    by_pair = [missed([one.output], one.references)[0] / len(set(one.references[0].split())) for one in pairs]
    assert final.test["missed"] == pytest.approx(statistics.fmean(by_pair))
    assert final.by_pair["test"].blocks["missed"] == pytest.approx(by_pair, rel=1e-5)

    assert "--set metrics.1.class=" in command("train", results.path, "--trial", results.trials[0].id).err
    (tmp_path / "mine.py").write_text(code + "\n# edited")
    with pytest.raises(raybench.BadInput, match="its code of metric missed changed"):
        run_in_process(tmp_path / "out", changes)


def test_functions_get_their_options_and_the_inputs_that_they_name():
    def inputs(outputs, references, sources, all_references, language, factor=1):
        assert (references, all_references, sources, language) == (["a", "c"], [["a", "b"], ["c"]], ["s", "t"], "de")
        return np.float32(factor)

    metrics = [
        {"name": "inputs", "class": inputs, "factor": 3},
        {"name": "one", "class": lambda outputs, references: np.array([True, False])},
        {"name": "two", "class": lambda outputs, references: 2},
    ]
    scores = raybench.score(OUTPUTS, [["a", "b"], "c"], sources=["s", "t"], target="de", metrics=metrics)
    assert scores == {"inputs": 3, "one": 0.5, "two": 2}
    assert (
        scores.signatures["inputs"].startswith("inputs|factor:3|refs:all|") and "refs:first" in scores.signatures["two"]
    )


def test_a_changed_glossary_changes_the_fingerprint_and_a_filled_cache_does_not():
    def with_terms(terms):
        cache = {}

        def found(outputs, references):
            return [cache.setdefault(output, len(terms & set(output.split()))) for output in outputs]

        return found

    def signature(function):
        return raybench.score(OUTPUTS, REFERENCES, metrics=[{"name": "found", "class": function}]).signatures["found"]

    used = with_terms({"a", "b"})
    assert signature(used) == signature(used) == signature(with_terms({"b", "a"})) != signature(with_terms({"a"}))


def test_a_function_survives_an_experiment_and_is_written_by_its_name():
    spec = raybench.Experiment(**TINY | {"metrics": [{"name": "missed", "class": missed}]})
    assert loading.to_document(spec)["metrics"] == [{"name": "missed", "class": "test_own_metrics:missed"}]
    assert prepare(loading.load(spec)).spec.metrics[1].options == {
        "class": "test_own_metrics:missed",
        "maximize": False,
    }


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda outputs, references: None, "it returned None. Return one number"),
        (lambda outputs, references: {"f1": 1.0}, "it returned {'f1': 1.0}"),
        (lambda outputs, references: outputs == references, "it returned True"),
        (lambda outputs, references: [1.0], "1 scores for 8 outputs"),
        (lambda outputs, references: float("nan"), "it returned nan"),
        (lambda outputs, references: [1 / len(text) for text in outputs], "fails on empty outputs"),
        (lambda outputs, references: outputs.split(), "AttributeError: .*, at test_own_metrics.py, line"),
        (lambda output, reference: len(output) / len(reference), "suggests one pair"),
        (lambda outputs, references: list(map(len, outputs)), "Add `maximize: true`"),
        (dict, "is not a plain function"),
        ("missing.py:mine", "there is no file"),
        (3, "write file.py:function"),
    ],
)
def test_a_bad_function_is_refused_before_training(function, message, tmp_path):
    changes = {"metrics": [{"name": "mine", "class": function}], "search.objective": "mine"}
    with pytest.raises(raybench.BadInput, match=f"metrics.*{message}"):
        raybench.run(TINY, tmp_path / "out", overrides=changes)
    assert not (tmp_path / "out").exists()
