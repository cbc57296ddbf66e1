"""Specs that are too large, and text that is no spec at all."""

import json

import pytest
from helpers import command
from hypothesis import given
from hypothesis import strategies as st

import raybench
from raybench.errors import BadInput
from raybench.spec import loading, overrides, yaml
from raybench.spec.experiment import ExperimentSpec

LAUGHS = "[&a0 [ha, ha], " + ", ".join(f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)) + "]"
MERGES = "[&a0 {k: 1}, " + ", ".join(f"&a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}" for n in range(1, 60)) + "]"

# Each is a key, its value as YAML, and what the refusal says. None would end in a test's lifetime, if it were taken.
TOO_LARGE = {
    "aliases": ("seeds", LAUGHS, "more than 10,000 values"),
    "merges": ("seeds", MERGES, "more than 10,000 values"),
    "aliased text": ("metrics", f"[&a {'x' * 1000}{', *a' * 300}]", "more than 250,000 characters"),
    "nesting": ("seeds", "[" * 50_000 + "]" * 50_000, "nested more than 20 deep"),
    "a loop": ("seeds", "&a [*a]", "contains itself"),
    "commas": ("seeds", "1," * 1000 + "1", "more than 1,000 entries"),
    "size": ("name", "x" * 300_000, "250,000"),
    "seeds": ("seeds", str(list(range(1001))), "more than 1,000 entries"),
    "budget": ("search", "{budget: 1e30}", "search.budget: this is past"),
    "evals": ("train", "{evals: 100000000}", "train.evals: this is past"),
    "steps": ("train", f"{{steps: {10**400}}}", "train.steps: this is past"),
    "epochs": ("train", "{epochs: 1e300}", "train.epochs: this is past"),
    "sweep": ("search", "{sweep: {lr: {log: [1, 2]}, points: 1000000000}}", "sweep.points: this is past"),
    "own sweep": ("optimizers", "[{name: sgd, sweep: {lr: {log: [1, 2]}, points: 9999}}]", "sweep.points: this is"),
    "models": (
        "search",
        json.dumps({"space": {f"model.{key}": {"choice": list(range(2, 99))} for key in ("units", "layers")}}),
        "more models than",
    ),
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_spec_past_a_limit_is_refused_from_a_file_and_from_set(case, tmp_path):
    key, value, expected = TOO_LARGE[case]
    (tmp_path / "spec.yaml").write_text(f"{key}: {value}\n")
    for source in ([tmp_path / "spec.yaml"], ["quickstart", "--set", f"{key}={value}"]):
        outcome = command("run", *source, "--out", tmp_path / "out")
        assert outcome.status == 2 and expected in outcome.err and len(outcome.err) < 400
    assert not (tmp_path / "out").exists()


def test_python_values_have_the_same_limits():
    shared, deep, loop = [1], [], []
    loop.append(loop)
    for _ in range(5000):
        shared, deep = [shared, shared], [deep]
    for value in (shared, deep, loop, range(10**30), list(range(20_000))):
        for arguments in ([{"seeds": value}], [{}, {"seeds": value}]):
            with pytest.raises(BadInput, match="Make it smaller"):
                loading.load(*arguments)
    with pytest.raises(BadInput, match="more than 1,000 entries"):
        raybench.Experiment(seeds=range(10**30))
    with pytest.raises(BadInput, match="nested more than"):
        loading.load({}, {"a." * 5000 + "a": 1})


def test_the_limit_on_searches_is_exact():
    spec = {"optimizers": "sgd,adam", "modes": "default,basic,full", "strategies": "asha,random", "seeds": range(1000)}
    assert len(loading.load(spec).seeds) == 1000
    with pytest.raises(BadInput, match="make 15,000 searches"):
        loading.load(spec | {"optimizers": "sgd,adam,adamw"})


def test_aliases_within_the_limits_are_read(tmp_path):
    text = "optimizers:\n- {name: sgd, space: &s {lr: {log: [1e-3, 1]}}}\n- {name: adam, space: {<<: *s}}\n"
    (tmp_path / "spec.yaml").write_text(text)
    one, other = loading.load(tmp_path / "spec.yaml").optimizers
    assert one.space == other.space != {}


PIECES = [
    *("data", "model", "optimizers", "seeds", "search", "space", "lr", "log", "name", "path", "metrics", "family"),
    *(": ", ": ", "\n", "\n", "\n  ", "- ", "? ", "[", "]", "{", "}", ", ", "'", '"', "#", "|", "---\n", "\t", "\0"),
    *("&a ", "*a", "<<: ", "!!int ", "!!set ", "!!binary ", "!!timestamp ", "!!bool ", "!!omap ", "!!float "),
    *("!!python/object/apply:os.getcwd ", "%YAML 1.3\n", "1", "1e999", ".nan", "~", "~x/", "2024-13-01", "é", "true"),
]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), min_size=10, max_size=10))
def test_no_text_crashes_the_parser(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    for text in texts:
        path.write_text(text, "utf-8")
        for read in (lambda: loading.load(path), lambda: loading.load({}, overrides.parse([f"data={text}"]))):  # noqa: B023
            try:
                assert isinstance(read(), ExperimentSpec)
            except BadInput as error:
                assert str(error)


words = st.sampled_from([piece for piece in PIECES if piece.isalpha()] + ["class", "pretrained", "source_vocabulary"])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | words | st.sampled_from(PIECES)
trees = st.recursive(leaves, lambda parts: st.lists(parts, max_size=3) | st.dictionaries(words, parts, max_size=3))


@given(st.dictionaries(st.sampled_from(raybench.Experiment.valid_keys()), trees, max_size=2))
def test_any_document_is_refused_clearly_or_survives_being_written(tmp_path_factory, document):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.dump(document), "utf-8")
    try:
        spec = loading.load(path)
    except BadInput as error:
        assert str(path) in str(error)
    else:
        path.write_text(loading.to_yaml(spec), "utf-8")
        assert loading.load(path) == spec
