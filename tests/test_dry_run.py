"""A dry run downloads nothing, refuses what the run would, and promises enough disk."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from corpus_files import served_once
from helpers import TINY, command, run_in_process

from raybench.corpora.downloads import Download
from raybench.corpora.named import CORPORA
from raybench.engine.cost import disk_needed
from raybench.engine.plan import make_plan, prepare
from raybench.results.folder import ResultsFolder
from raybench.search.registry import STRATEGIES
from raybench.spec import loading

SMALL = {"data.limit": {"train": 40, "validation": 4, "test": 4}, "model.vocabulary": "words", "metrics": "loss"}


@pytest.fixture
def dry_run(tmp_path):
    def run(*settings, changes=SMALL, out=tmp_path / "out"):
        (tmp_path / "tiny.yaml").write_text(loading.to_yaml(loading.load(TINY, changes)))
        return command("run", tmp_path / "tiny.yaml", "--dry-run", "--out", out, *(f"--set={s}" for s in settings))

    return run


def forbid_downloads(monkeypatch, tmp_path):
    for name in ("downloads.fetch", "hub.parts"):
        monkeypatch.setattr(f"raybench.corpora.{name}", lambda *_: pytest.fail("it would download"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setenv("RAYBENCH_CACHE", str(tmp_path / "empty cache"))


@pytest.mark.parametrize(("preset", "pairs"), [("nmt-iwslt15", 133_317), ("nmt-multi30k", 29_000)])
def test_an_lstm_is_priced_without_its_corpus_at_its_largest_vocabularies(preset, pairs, monkeypatch, tmp_path):
    forbid_downloads(monkeypatch, tmp_path)
    outcome = command("run", preset, "--dry-run", "--out", tmp_path / "out", "--set=resources.disk=0")
    assert f"{pairs:,} pairs to train on" in outcome.out and "Searches:  4" in outcome.out

    plan = make_plan(prepare(loading.load(preset, {"modes": "basic"}), download=False), weights=False)
    two_embeddings_and_the_output_layer = 3 * plan.spec.model.vocabulary_size * plan.spec.model.units
    assert max(plan.model_bytes.values()) > 4 * two_embeddings_and_the_output_layer


@pytest.mark.parametrize("data", [{"hub": "someone/pairs"}, {"name": "multi30k", "splits": {"train": "val"}}])
def test_a_corpus_of_unknown_size_is_not_fetched_to_count_it(data, dry_run, monkeypatch, tmp_path):
    forbid_downloads(monkeypatch, tmp_path)
    outcome = dry_run(changes={"data": data})
    assert outcome.status == 2 and "`raybench data`" in outcome.err


def test_a_folder_from_another_machine_is_compared_without_its_corpus(dry_run, monkeypatch, tmp_path):
    origin = []
    for split in ("train", "val", "test"):
        for language, text in (("en", "the dog sees {} {} birds"), ("de", "der Hund sieht {} {} Vögel")):
            path = tmp_path / f"{split}.{language}"
            path.write_text("".join(text.format(number, split) + "\n" for number in range(12)), "utf-8")
            origin.append(Download(served_once(path, monkeypatch)))
    monkeypatch.setitem(CORPORA, "multi30k", replace(CORPORA["multi30k"], origins={"de": origin}))
    changes = SMALL | {"data": {"name": "multi30k"}, "modes": "default"}
    changes.pop("data.limit")
    run_in_process(tmp_path / "out", changes)

    forbid_downloads(monkeypatch, tmp_path)
    assert dry_run(changes=changes).status == 0
    assert "holds another experiment: train.steps was 9" in dry_run("train.steps=10", changes=changes).err


def test_it_refuses_a_tracking_uri_or_a_folder_as_the_run_does(dry_run, tmp_path):
    outcome = dry_run("tracking.uri=wandb://x")
    assert outcome.status == 2 and "tracking.uri" in outcome.err
    assert "can't write to" in dry_run(out=tmp_path / "tiny.yaml/out").err
    with ResultsFolder(tmp_path / "out").claimed():
        assert "another run is using" in dry_run().err


def test_it_refuses_storage_as_the_run_does_and_writes_nothing_there(dry_run, tmp_path):
    def refusal(storage, *settings):
        outcome = dry_run(f"resources.storage={storage}", *settings)
        assert outcome.status == 2
        return outcome.err

    assert dry_run(f"resources.storage={tmp_path}/new").status == 0
    assert not (tmp_path / "new").exists() and not (tmp_path / "out").exists()
    assert "can't use" in refusal(tmp_path / "tiny.yaml/below")
    assert "would overlap" in refusal(tmp_path)

    (tmp_path / "foreign/out").mkdir(parents=True)
    (tmp_path / "foreign/out/notes.txt").touch()
    assert "holds files that raybench didn't write" in refusal(tmp_path / "foreign")

    run_in_process(tmp_path / "copied/out", SMALL | {"modes": "default"})
    assert "holds another experiment: modes had 'default'" in refusal(tmp_path / "copied")
    assert dry_run(f"resources.storage={tmp_path}/copied", "modes=default,basic").status == 0


def peak_use(out, spec, lanes, monkeypatch):
    """Runs a spec, and measures its files before each is deleted or moved, which is when they take the most room."""
    scratch = out.with_name("scratch")
    scratch.mkdir()
    peaks = {"checkpoints": 0, "models": 0}

    def measuring(function):
        def measured(*arguments, **keys):
            places = (out / "checkpoints", out / "models", scratch)
            files = [path for place in places for path in place.rglob("*") if path.is_file()]
            total = sum(path.stat().st_size for path in files)
            held = sum(path.stat().st_size for path in files if path.parent == places[0] and path.suffix != ".zip")
            peaks.update(checkpoints=max(peaks["checkpoints"], held), models=max(peaks["models"], total - held))
            return function(*arguments, **keys)

        return measured

    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(Path, "unlink", measuring(Path.unlink))
    monkeypatch.setattr(Path, "rename", measuring(Path.rename))
    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", measuring(tempfile.TemporaryDirectory.cleanup))
    run_in_process(out, spec, lanes=lanes)
    return peaks


@pytest.mark.parametrize(
    "searches",
    [
        {"modes": "default", "optimizers": "adam,sgd"},
        *({"strategies": name} for name in STRATEGIES),
        {"strategies": "asha", "search.parallel": 3},
        {"strategies": "successive_halving,hyperband,asha", "seeds": [1, 2]},
    ],
    ids=lambda searches: "-".join(map(str, searches.values())),
)
def test_the_promised_disk_holds_the_runs_peak(searches, monkeypatch, tmp_path):
    # The model outweighs its files' headers, and a timed checkpoint falls due at every step.
    spec = SMALL | {"model.units": 96, "train": {"steps": 4, "batch_size": 2, "evals": 4}, "search.eta": 2}
    spec |= {"search.budget": 4 if "restart_halving" in searches.values() else 3}
    spec |= {"resources.checkpoint_every": "0.000001s"} | searches
    promised = disk_needed(make_plan(prepare(loading.load(TINY, spec)), weights=False), slots=1)
    peaks = peak_use(tmp_path / "out", spec, 2, monkeypatch)
    slack = 5 if "seeds" in searches else 3  # the promise allows for all of its searches being under way at once
    assert peaks["checkpoints"] <= promised.checkpoints + promised.weights <= slack * peaks["checkpoints"]
    assert peaks["models"] <= promised.models <= 3 * peaks["models"]
