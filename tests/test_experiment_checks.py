"""`raybench.Experiment` refuses what a run would, wherever the spec alone shows it."""

import pytest

import raybench
from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadSpec
from raybench.spec import loading

FULL = {"modes": "full"}
MISTAKES = [
    ("train.schedule", {"train": {"schedule": "cosin"}}),
    ("train.steps", {"train": {"steps": 0}}),
    ("train.warmup_steps", {"train": {"steps": 5, "warmup_steps": 6}}),
    ("strategies.1", {"strategies": ["asha", "bayes"]}),
    ("optimizers.0", {"optimizers": "adamm"}),
    ("optimizers.0", {"optimizers": {"name": "adam", "fixed": {"lr": 0.1}}}),
    ("optimizers.0.name", {"optimizers": {"name": "adam", "class": "mine.py:Mine"}}),
    ("optimizers.0.fixed.momentum", {"optimizers": {"name": "adam", "fixed": {"momentum": 0.9}}}),
    ("optimizers.0.fixed.beta1", {"optimizers": {"name": "adam", "fixed": {"beta1": 2.0}}}),
    ("optimizers.0.space.rate", {"optimizers": {"name": "adam", "space": {"rate": {"log": [0.1, 1]}}}}),
    ("search.objective", {"search": {"objective": "blue"}}),
    ("search.space.rate", {"search": {"space": {"rate": {"log": [0.1, 1]}}}}),
    ("search.space.model.unit", FULL | {"search": {"space": {"model.unit": {"choice": [8]}}}}),
    ("search.space.model.units", FULL | {"search": {"space": {"model.units": {"int": [0, 8]}}}}),
    ("search.space.train.epochs", FULL | {"search": {"space": {"train.epochs": {"int": [1, 8]}}}}),
    ("search.space.train.schedule", FULL | {"search": {"space": {"train.schedule": {"choice": ["cosin"]}}}}),
    ("metrics.1", {"metrics": ["bleu", "rouge9"]}),
    ("metrics.0.stem", {"metrics": {"name": "bleu", "stem": True}}),
    ("report.metric", {"report": {"metric": "blue"}}),
    ("report.strategy", {"report": {"strategy": "tpe"}}),
    ("data.0.name", {"data": {"name": "samsun"}}),
    ("data.0.target", {"data": {"name": "multi30k", "source": "en", "target": "fi"}}),
    ("data.1", {"data": [{"name": "synthetic-en-de"}, {"name": "synthetic-en-de"}]}),
]


@pytest.mark.parametrize(("key", "keys"), MISTAKES)
def test_a_mistake_is_refused_in_the_runs_own_words(key, keys):
    with pytest.raises(BadSpec) as at_once:
        raybench.Experiment(**keys)
    with pytest.raises(BadSpec) as in_a_run:
        make_plan(prepare(loading.load(keys), download=False), weights=False)
    assert at_once.value.key == key and str(at_once.value) == str(in_a_run.value)


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("tracking.uri", {"tracking": {"uri": "wandb://x"}}),
        ("resources.precision", {"resources": {"device": "cpu", "precision": "bf16"}}),
        ("resources.workers", {"resources": {"device": "tpu", "workers": 3}}),
    ],
)
def test_what_no_machine_could_do_is_refused(key, keys):
    with pytest.raises(BadSpec, match=f"^{key}: "):
        raybench.Experiment(**keys)


@pytest.mark.parametrize("preset", loading.PRESETS)
def test_every_preset_passes_without_a_warning(preset, caplog):
    document = loading.to_document(loading.load(preset))
    assert loading.to_document(raybench.Experiment(**document)) == document and not caplog.records


def test_neither_data_nor_code_nor_an_accelerator_is_needed(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('it was imported')")
    spec = raybench.Experiment(
        data={"path": tmp_path / "not yet there"},
        model={"pretrained": "nobody/nothing"},
        optimizers={"name": "mine", "class": f"{tmp_path}/mine.py:Mine", "fixed": {"gain": 2}},
        search={"space": {"lr": {"log": [0.1, 1]}}, "objective": "own"},
        metrics={"name": "own", "evaluate": str(tmp_path / "mine.py")},
        resources={"device": "cuda", "workers": 8},
    )
    assert spec.optimizers[0].fixed == {"gain": 2}
