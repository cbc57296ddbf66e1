"""A results folder of each format, cut short on another machine. Every later release must open and resume it."""

import io
import lzma
import shutil
from pathlib import Path

import pytest
from helpers import TINY, chosen, command, read_csv, run_in_process
from tracked import assert_synced, mirror, runs_of

from raybench.engine.plan import make_plan, prepare
from raybench.report.evidence import Evidence
from raybench.report.model_tables import cost_of
from raybench.results.index import FolderIndex
from raybench.spec import loading, yaml
from raybench.tracking import embedded


@pytest.mark.parametrize("kept", sorted(Path(__file__).parent.glob("fixtures/format-*")), ids=lambda path: path.name)
def test_a_stored_folder_reports_generates_and_resumes(kept, tmp_path, monkeypatch):
    empty_database = embedded.empty_database()  # building it in each new cache would take seconds
    monkeypatch.setattr(embedded, "empty_database", lambda: empty_database)
    for name in ("HOME", "RAYBENCH_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "autre machine" / name))
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow
    before = FolderIndex.read(shutil.copytree(kept / "folder", tmp_path / "mes résultats"))
    folder = before.folder
    folder.mlflow.write_bytes(lzma.decompress((kept / "mlflow.db.xz").read_bytes()))
    assert list(folder.checkpoints.glob("*.safetensors"))

    assert "This experiment is not finished" in command("report", folder.root).out
    assert "This experiment is not finished" in (folder.report / "index.html").read_text("utf-8")
    samples = before.samples(chosen(before)[1].key)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(sample.source for sample in samples)))
    outputs = command("generate", folder.models / "synthetic-en-de").out
    assert outputs.splitlines() == [sample.output for sample in samples] and outputs.strip()

    results = run_in_process(folder.root, yaml.read(folder.spec)[0])
    assert folder.journal.read_bytes().startswith((kept / "folder/journal.jsonl").read_bytes())
    assert len(results.work) > len(before.work) and not any(work.rebuilt for work in results.work)
    ours, theirs = (
        read_csv(path, ["seconds", "params", "reason", "steps_charged"])
        for path in (folder.trials, kept / "undisturbed-trials.csv")
    )
    objectives = [[float(row.pop("objective")) for row in table] for table in (ours, theirs)]
    assert ours == theirs and objectives[0] == pytest.approx(objectives[1], rel=1e-5)  # CPUs round differently

    client = mirror(folder)
    assert_synced(client, results)
    assert all(client.list_artifacts(run.info.run_id) for run in runs_of(client, "tags.kind = 'final'"))


FORMAT_1 = Path(__file__).parent / "fixtures/format-1/folder"
DATA = "synthetic-en-de"


def test_a_spec_that_leaves_the_changed_defaults_unsaid_goes_on_as_it_began(tmp_path, caplog):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    spec = yaml.read(out / "spec.yaml")[0]
    del spec["model"]["vocabulary"]
    with caplog.at_level("INFO", "raybench"):
        results = run_in_process(out, spec)
    assert "goes on as it began" in caplog.text and "model.vocabulary: words" in caplog.text
    assert results.start.spec["data"][0]["validation_sample"] == "by_seed"
    assert not any(work.rebuilt for work in results.work)


def test_a_folder_whose_scores_have_been_corrected_is_refused_with_what_to_run(tmp_path, monkeypatch):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    monkeypatch.setattr("raybench.metrics.corrections._corrections", lambda *_: ["markers are boundaries"])
    outcome = command("run", out / "spec.yaml", "--out", out)
    assert outcome.status == 2 and "markers are boundaries" in outcome.err and f"--out {out}-corrected" in outcome.err
    assert (out / "journal.jsonl").read_bytes() == (FORMAT_1 / "journal.jsonl").read_bytes()


def test_a_released_folders_model_becomes_an_entry_of_a_list_and_has_its_size(tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    spec = yaml.read(out / "spec.yaml")[0]
    models = [spec["model"] | {"name": "wide", "units": 8}, spec["model"] | {"name": "old"}]
    before = FolderIndex.read(out)
    grown = run_in_process(out, spec | {"model": models, "report.metric": "bleu"})
    evidence = Evidence(grown)
    assert not any(work.rebuilt for work in grown.work)
    [final] = [final for arm in evidence.arms for final in evidence.finals(DATA, arm).values() if not final.parameters]
    assert final == before.finals[final.key]
    wide, old = ([cost_of(evidence, DATA, arm) for arm in evidence.arms if arm.model == m["name"]] for m in models)
    assert wide[0].parameters > old[0].parameters == old[1].parameters > 0


def test_a_released_folder_that_has_lost_its_start_line_resumes(tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    lines = (out / "journal.jsonl").read_bytes().splitlines(keepends=True)
    (out / "journal.jsonl").write_bytes(b"".join(line for line in lines if b'"kind":"start"' not in line))
    results = run_in_process(out, yaml.read(out / "spec.yaml")[0])
    assert results.start.spec["data"][0]["overlap"] == "keep"
    assert len(results.searches) == 3 and not any(work.rebuilt for work in results.work)


@pytest.mark.parametrize(
    ("target", "correction"),
    [("Haus {}", None), ("▁Ha us ▁{}", "own ▁"), ("a b c d e f g h i j k l m n o p q r s t u v w x y z {}", "twice")],
)
def test_which_subword_corpora_now_score_differently(target, correction, tmp_path):
    rows = "".join(f"house {number}\t{target.format(number)}\n" for number in range(60))
    (tmp_path / "pairs.tsv").write_text(f"source\ttarget\n{rows}", encoding="utf-8")
    data = {"path": str(tmp_path / "pairs.tsv"), "task": "translation"}
    spec = loading.load(TINY, {"data": data, "model.vocabulary": "subwords", "generate.max_new_tokens": None})
    [summary] = make_plan(prepare(spec)).data.values()
    assert correction in " ".join(summary.corrections) if correction else not summary.corrections
