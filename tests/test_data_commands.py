"""`raybench data`, `init`, `evaluate` and `generate`."""

import io
import json

import pytest
from corpus_files import PAIRS, write_aligned, write_files
from helpers import chosen, command, run_in_process

from raybench.engine.plan import prepare
from raybench.spec import loading

SIDES = ("--source", "en", "--target", "de")


def test_a_dump_is_in_the_files_order_and_reads_back_as_the_same_splits(tmp_path):
    write_aligned(tmp_path, "all")
    dump = command("data", tmp_path / "all", *SIDES, "--dump").out
    records = list(map(json.loads, dump.splitlines()))
    assert [(record["source"], record["target"]) for record in records] == [pair[:2] for pair in PAIRS]
    assert sum(record["split"] == "test" for record in records) == 4
    write_files(tmp_path, {"dump.jsonl": dump})
    assert command("data", tmp_path / "dump.jsonl", "--dump", "--set", "seeds=2").out == dump


def test_data_and_run_warn_of_what_the_model_would_lose(tiny_t5, tmp_path):
    write_aligned(tmp_path / "corpus", "train")
    write_aligned(tmp_path / "corpus", "test", PAIRS[:4])
    settings = [f"--set=model.pretrained={tiny_t5}", "--set=model.max_source_tokens=8"]
    shown = command("data", tmp_path / "corpus", *SIDES, *settings)
    assert command("init", tmp_path / "corpus", *SIDES, *settings, "--out", tmp_path / "spec.yaml").status == 0
    priced = command("run", tmp_path / "spec.yaml", "--dry-run")
    assert (shown.status, priced.status) == (0, 0) and PAIRS[0].target in shown.out
    for warning in ("stands in validation or test: 2", "4 of the 4 test sources are cut at 8", "can't spell"):
        assert warning in shown.err and warning in priced.err


def test_init_writes_a_spec_for_the_same_data_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"Is it {n}?,It is {n}.\n" for n in range(3000))
    write_files(tmp_path, {"my data/007.csv": 'the #question,"a: b"\n' + rows, "specs/keep": ""})
    arguments = ["init", "my data/007.csv", "--source", "the #question", "--target", "a: b", "--out", "specs/a.yaml"]
    assert command(*arguments).status == 0
    spec, datasets, _ = prepare(loading.load("specs/a.yaml"))
    assert (spec.name, list(map(len, datasets["007", 1].splits.values()))) == ("007", [2400, 200, 300])
    assert "File exists" in command(*arguments).err


@pytest.fixture(scope="module")
def two_ways(tmp_path_factory):
    """A small run in both directions, its best model, and that model's test outputs."""
    overrides = {"data.source": "en,de", "data.target": "de,en", "modes": "default", "metrics": "chrf"}
    overrides |= {"optimizers": {"name": "adam", "fixed": {"lr": 0.05}}, "train.steps": 60, "train.evals": 1}
    results = run_in_process(tmp_path_factory.mktemp("two-ways"), overrides)
    final = chosen(results)[1]
    outputs = (results.folder.outputs / f"{final.key}.jsonl").read_text("utf-8")
    return results.folder.models / "synthetic-en-de", final, outputs


def test_evaluate_gives_a_saved_models_recorded_scores(two_ways, tmp_path):
    model, final, outputs = two_ways
    data = ["--data", "synthetic-en-de", "--source", "en,de", "--target", "de,en", "--set", "data.limit.test=12"]
    outcome = command("evaluate", model, *data, "--metrics", "loss,chrf", "--json", "--outputs", tmp_path / "out")
    assert json.loads(outcome.out) == pytest.approx(final.test)
    assert (tmp_path / "out").read_text("utf-8") == outputs


def test_evaluate_scores_all_of_a_corpus_without_splits_in_a_direction_that_the_model_knows(two_ways, tmp_path):
    write_aligned(tmp_path, "a", sides=("en", "de"))
    write_aligned(tmp_path, "a", sides=("en", "fr"))
    assert "Scored 40 pairs" in command("evaluate", two_ways[0], "--data", tmp_path, *SIDES).err
    refused = command("evaluate", two_ways[0], "--data", tmp_path, "--source", "en", "--target", "fr")
    assert refused.status == 2 and "translates en-de, de-en" in refused.err


def test_generate_goes_in_the_direction_that_is_asked_for(two_ways, monkeypatch):
    model, _, outputs = two_ways
    last = list(map(json.loads, outputs.splitlines()))[12:]
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(one["source"].partition(": ")[2] + "\n" for one in last)))
    assert "Choose with --source and --target" in command("generate", model).err
    assert command("generate", model, "--target", "en").out.splitlines() == [one["output"] for one in last]


@pytest.mark.parametrize(
    ("source", "named", "remedy"),
    [
        ("English text", "data.language: de", "data.language=de"),
        ("Vorlage", "data.prefix: ", "data.prefix=translate English to German"),
    ],
)
def test_the_warning_about_t5s_prefix_names_a_remedy_that_works(source, named, remedy, tiny_t5, tmp_path):
    rows = "".join(f"{pair.source};{pair.target}\n" for pair in PAIRS)
    write_files(tmp_path, {"a.csv": f"{source};Übersetzung (DE)\n{rows}"})
    sides = ["--source", source, "--target", "Übersetzung (DE)"]
    arguments = ["data", tmp_path / "a.csv", *sides, f"--set=model.pretrained={tiny_t5}"]
    assert named in command(*arguments).err
    mended = command(*arguments, "--set", remedy)
    assert mended.status == 0 and "task prefix" not in mended.err
