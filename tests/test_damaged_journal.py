"""Any one line of a journal may be damaged, and is then deleted, as the message advises."""

import json
import shutil

import pytest
from helpers import TINY, command, read_csv, run_in_process

import raybench
from raybench.errors import BadInput
from raybench.report.evidence import Evidence
from raybench.report.writing import write_report
from raybench.results.index import FolderIndex
from raybench.spec import loading

SPEC = {"modes": ["default", "basic"], "strategies": "asha", "train.steps": 3, "train.evals": 3, "search.budget": 2}
KINDS = ["journal", "start", "setup", "underway", "evaluation", "work", "trial", "final", "search"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("whole"), SPEC)


def lines_of(results):
    return results.folder.journal.read_bytes().splitlines(keepends=True)


def copy_with(whole, out, index, replacement=b""):
    lines = lines_of(whole)
    lines[index] = replacement
    shutil.copytree(whole.folder.root, out)
    (out / "journal.jsonl").write_bytes(b"".join(lines))
    return out


def tables(results):
    return read_csv(results.folder.results), read_csv(results.folder.trials, ["seconds"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_deleted_line_is_made_up_for_by_the_same_command(whole, kind, tmp_path):
    indices = [index for index, line in enumerate(lines_of(whole)) if json.loads(line)["kind"] == kind]
    for index in indices:
        out = copy_with(whole, tmp_path / str(index), index)
        if kind != "start":
            write_report(Evidence(FolderIndex.read(out)), out / "report", figures=False)
            assert str(raybench.load_results(out))
        resumed = run_in_process(out, SPEC)
        assert tables(resumed) == tables(whole) and resumed.leaders == whole.leaders
        assert len(resumed.work) - len(whole.work) <= (kind in ("evaluation", "final"))
        assert resumed.id == FolderIndex.read(out).id != ""


@pytest.mark.parametrize("name", ["report", "ui", "track", "replay"])
def test_a_reader_says_how_to_get_the_start_line_back(whole, name, tmp_path):
    outcome = command(name, copy_with(whole, tmp_path / "out", 1))
    assert outcome.status == 2 and "has lost its `start` line" in outcome.err


def test_another_spec_is_still_refused_without_the_start_line(whole, tmp_path):
    out = copy_with(whole, tmp_path / "out", 1)
    with pytest.raises(BadInput, match="steps was 3, and is now 6"):
        run_in_process(out, SPEC | {"train.steps": 6})
    (out / "spec.yaml").unlink()
    with pytest.raises(BadInput, match="yaml is gone too"):
        run_in_process(out, SPEC)


@pytest.mark.parametrize("damage", [b"\n", b"\x00\xff\x00\n", b"[1]\n", b'{"kind":"start","format":1}\n'])
@pytest.mark.parametrize("index", [0, 1, 5])
def test_a_damaged_line_is_named_and_the_journal_left_as_it_is(whole, index, damage, tmp_path):
    out = copy_with(whole, tmp_path / "out", index, damage)
    before = (out / "journal.jsonl").read_bytes()
    (tmp_path / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, SPEC)))
    for outcome in (command("report", out), command("run", tmp_path / "spec.yaml", "--out", out)):
        assert outcome.status == 2 and f"line {index + 1}: this is no journal row" in outcome.err
    assert (out / "journal.jsonl").read_bytes() == before
