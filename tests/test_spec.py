import math

import pytest
from helpers import TINY
from hypothesis import given
from hypothesis import strategies as st

import raybench
from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadInput
from raybench.spec import loading, overrides, yaml
from raybench.spec.changes import conflicts
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.space import Range


def load(*assignments, source=TINY):
    return loading.load(source, overrides.parse(list(assignments)))


def refusal(source, *assignments):
    with pytest.raises(BadInput) as error, loading.opened(source, overrides.parse(list(assignments))) as spec:
        make_plan(prepare(spec), weights=False)
    return str(error.value)


def test_yaml_and_python_give_the_same_spec(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "data: {path: corpus, source: no, target: de}\n"
        "optimizers: [sgd, {name: adamw, fixed: {weight_decay: 1e-1}}]\n"
        "search:\n  space: {lr: {log: [1e-5, 1e-2]}}\n"
    )
    in_python = raybench.Experiment(
        name="mine",
        data={"path": tmp_path / "corpus", "source": "no", "target": "de"},
        optimizers=["sgd", {"name": "adamw", "fixed": {"weight_decay": 0.1}}],
        search={"space": {"lr": {"log": [0.00001, 0.01]}}},
    )
    assert loading.load(tmp_path / "mine.yaml") == loading.load(in_python)


@pytest.mark.parametrize("preset", ["quickstart", "t5-small"])
def test_a_written_spec_reads_back_the_same(preset, tmp_path):
    spec = load("data.path=somewhere", "resources.disk=1234567", source=preset)
    (tmp_path / "spec.yaml").write_text(loading.to_yaml(spec))
    assert loading.load(tmp_path / "spec.yaml") == spec


def test_a_written_spec_holds_no_password():
    assert "hunter2" not in loading.to_yaml(load("tracking.uri=https://me:hunter2@example.org/mlflow"))


def test_set_takes_lists_without_quotes_and_leaves_text_alone():
    spec = load("seeds=1,2,3", "optimizers=sgd,adam", "modes=full", "data.prefix=in short, say: ")
    assert (spec.seeds, spec.modes) == ([1, 2, 3], ["full"])
    assert [optimizer.name for optimizer in spec.optimizers] == ["sgd", "adam"]
    assert spec.data[0].prefix == "in short, say: "


def test_set_reaches_into_lists():
    source = TINY | {"data": [{"path": "a"}, {"path": "b"}], "optimizers": ["sgd", "adam"]}
    spec = load("data.limit.test=5", "data.1.name=second", "optimizers.adam.fixed.lr=1e-4", source=source)
    assert [(data.limit.test, data.name) for data in spec.data] == [(5, None), (5, "second")]
    assert [optimizer.fixed for optimizer in spec.optimizers] == [{}, {"lr": 1e-4}]


def test_set_replaces_what_cannot_stand_beside_it():
    assert load("train.epochs=2").train.steps is None
    assert load("model.family=t5").model.pretrained == "google-t5/t5-small"
    assert load("search.space.lr.log=1e-3,1", "search.space.lr.linear=1,2").search.space["lr"].scale == "linear"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train:\n  stepz: 3", "line 2: train.stepz: unknown key 'stepz'. Did you mean 'steps'?"),
        ("name: a\nbudget: 3", "line 2: budget: unknown key. Did you mean search.budget?"),
        (
            "optimizers:\n- sgd\n- adamm",
            "line 3: optimizers: unknown optimizer 'adamm'. Did you mean 'adam'?",
        ),
        ("strategies: [sucessive_halving]", "Did you mean 'successive_halving'?"),
        ("modes: [ful]", "Did you mean 'full'?"),
        ("metrics: [blue]", "Did you mean 'bleu'?"),
        ("metrics: [{name: rouge1, stemm: true}]", "Did you mean 'stem'?"),
        ("search: {objective: rougel}", "search.objective: unknown metric"),
        ("model: {family: ltsm}", "Did you mean 'lstm'?"),
        (
            "model:\n  family: lstm\n  unit: 3",
            "line 3: model.unit: unknown key 'unit'. Did you mean 'units'?",
        ),
        ("model: {family: lstm, layers: 3}", "layers can't be 3"),
        ("data: {name: synthetic}", "Did you mean 'synthetic-en-de'?"),
        ("data:\n  path: nowhere", "line 2: data.path: there is no file or folder"),
        ("data: {source: en}", "say where the corpus is"),
        ("seeds: [1, 1]", "1 is listed twice"),
        ("seeds: []", "list at least one"),
        ("name: ../up", "can't be a name"),
        ("train: {steps: 3, epochs: 1}", "steps or epochs, not both"),
        ("train: {batch_size: 0}", "train.batch_size: must be greater than 0, not 0."),
        ("search: {budget: 0.5}", "search.budget: must be greater than or equal to 1"),
        ("search: {space: {lr: {log: [0, 1]}}}", "a log range can't start at 0"),
        ("search: {space: {lr: {log: [1, 1]}}}", "is empty"),
        ("search: {space: {lr: [1, 2]}}", "write a range as"),
        ("search: {space: {momentum: {linear: [0, 1]}}}", "search.space.momentum: unknown hyperparameter"),
        ("search: {space: {beta1: {linear: [0, 2]}}}", "adam can't have beta1 = 2"),
        ("optimizers: [{name: sgd, fixed: {beta1: 0.9}}]", "unknown hyperparameter of sgd 'beta1'"),
        ("optimizers: [{name: sgd, fixed: {lr: 1}}]", "leaves mode basic nothing to tune"),
        ("optimizers: [{name: adam, fixed: {eps: tiny}}]", "it must be a number"),
        ("search: {space: {model.unit: {int: [1, 2]}}}", "Did you mean 'model.units'?"),
        ("search: {space: {units: {int: [1, 2]}}}", "Did you mean 'model.units'?"),
        ("search: {space: {model.units: {log: [8, 64]}}}", "Use int or choice for whole numbers"),
        ("search: {space: {model.layers: {int: [0, 4]}}}", "could draw model.layers = 0"),
        ("search: {space: {model.layers: {choice: [1, 3]}}}", "no model of this space can exist: the bi encoder"),
        ("model: {architecture: gnmt, attention: none}", "attention can't be none"),
        ("model: {encoder: gnmt, layers: 1}", "layers can't be 1"),
        ("generate: {method: sample, temperature: 0}", "generate.temperature: must be greater than 0"),
        ("search: {space: {model.attention: {choice: [luong, loung]}}}", "Did you mean 'luong'?"),
        ("search: {space: {train.schedule: {choice: [cosin]}}}", "Did you mean 'cosine'?"),
        ("search: {space: {train.steps: {int: [1, 9]}}}", "must be the same for all trials"),
        ("search: {space: {model.vocabulary_size: {int: [9, 99]}}}", "changes what the loss is measured on"),
        ("search: {sweep: {lr: {linear: [-1, 1]}, points: 3}}", "search.sweep: adam can't have lr = -1"),
        ("search: {space: {train.warmup_steps: {int: [1, 99999]}}}", "Warm up for fewer"),
        ("optimizers: [{name: soap, space: {precondition_frequency: {log: [2, 50]}}}]", "must be a whole number"),
        ("optimizers: [{name: rmsprop, fixed: {alpha: 2}}]", "its first step gives NaN"),
        ("resources: {disk: 20}", "give a unit, as in 20GB"),
        ("train: {steps: true}", "train.steps: this key doesn't take true or false"),
        ("resources: {slots: many}", "use auto, or a whole number"),
        ("seeds: [1]\nseeds: [2]", "line 2: this is not valid YAML: found duplicate key"),
        ("train: {steps: 3", "this is not valid YAML"),
        ("- a list", "a spec is a mapping"),
    ],
)
def test_a_bad_spec_gets_one_message_with_its_file(text, expected, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    message = refusal(tmp_path / "bad.yaml")
    assert expected in message
    assert message.startswith(str(tmp_path / "bad.yaml")) and "\n" not in message


def test_a_bad_override_is_blamed_and_not_the_file():
    assert refusal("quickstart", "train.step=3").startswith("--set: train.step: unknown key")
    assert "Did you mean 'quickstart'?" in refusal("quikstart")


keys = st.lists(
    st.sampled_from(
        [
            "data",
            "model",
            "train",
            "search",
            "space",
            "lr",
            "log",
            "optimizers",
            "adam",
            "fixed",
            "metrics",
            "seeds",
            "0",
            "7",
            "limit",
            "name",
        ]
    ),
    min_size=1,
    max_size=5,
).map(".".join)
values = st.one_of(st.text(max_size=8), st.sampled_from(["1", "1,2", "[a, {b: 1}]", "{}", "null", "[", "-1", "1e999"]))


@given(st.lists(st.tuples(keys, values), max_size=3))
def test_no_override_crashes(assignments):
    try:
        spec = load(*(f"{key}={value}" for key, value in assignments))
    except BadInput as error:
        assert str(error)
    else:
        assert isinstance(spec, ExperimentSpec)


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.booleans())
def test_a_value_survives_the_command_line(value):
    assert yaml.parse_value(repr(value).lower()) == value


@given(st.sampled_from(["log", "linear", "int"]), st.integers(1, 50), st.integers(1, 50), st.floats(0, 1))
def test_a_range_stays_within_its_bounds(scale, low, width, quantile):
    assert low <= Range.model_validate({scale: [low, low + width]}).at(quantile) <= low + width


def test_ranges_have_their_scales():
    assert math.isclose(Range.model_validate({"log": [1e-4, 1]}).at(0.5), 1e-2)
    assert Range.model_validate({"linear": [0, 4]}).at(0.25) == 1
    assert [Range.model_validate({"int": [1, 3]}).at(q / 6) for q in range(6)] == [1, 1, 2, 2, 3, 3]


def test_only_additions_extend_an_experiment():
    old = prepare(load())[0]

    def after(*assignments):
        return list(conflicts(old, prepare(load(*assignments))[0]))

    assert after("seeds=2,1", "optimizers=sgd,adam", "metrics=bleu,chrf", "resources.slots=1") == []
    assert after("train.steps=10") == ["train.steps was 9, and is now 10"]
    assert after("seeds=2") == ["seeds had 1, which is now left out"]


def test_set_overrules_a_presets_own_ranges():
    assert [o.space for o in load("search.space.lr.log=1e-6,1e-5", source="t5-small").optimizers] == [{}] * 2
    fixed = load("optimizers.adam.fixed.lr=0.1", source="t5-small")
    assert [bool(optimizer.space) for optimizer in fixed.optimizers] == [True, False]


def test_a_model_folder_is_made_absolute_for_the_workers(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path)
    assert load("model.pretrained=mine").model.pretrained == str(tmp_path / "mine")
    assert load("model.pretrained=owner/name").model.pretrained == "owner/name"


def test_an_option_of_a_metric_that_is_not_listed_is_refused():
    with pytest.raises(BadInput, match="the spec lists no metrics"):
        loading.load("quickstart", {"metrics.bleu.lowercase": True})


def test_python_keys_are_read_as_a_files_are():
    assert raybench.Experiment(data={"limit": {"train": 5}}).data[0].limit.train == 5
    with pytest.raises(BadInput, match=r"^steps: unknown key\. Did you mean train\.steps\?"):
        raybench.Experiment(steps=3)
