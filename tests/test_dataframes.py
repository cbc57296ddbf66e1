"""`Results.table`, against what pandas reads from the CSV files."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import run_in_process
from simulated import simulate

import raybench
from raybench.report.evidence import Evidence
from raybench.report.writing import write_report
from raybench.results.index import FolderIndex

NAMES = ["results", "trials", "curves", "verdicts"]
SIMULATED = {"optimizers": ["sgd", "adam"], "seeds": [1, 2], "train": {"steps": 9}, "metrics": ["loss"]}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out = tmp_path_factory.mktemp("tables") / "out"
    space = {"train.batch_size": {"choice": [4, 8]}}
    changes = {"optimizers": ["sgd", "adam"], "modes": ["default", "full"], "seeds": [1, 2], "train.evals": 3}
    run_in_process(out, changes | {"search": {"budget": 2, "space": space}})
    write_report(Evidence(FolderIndex.read(out)), out / "report", figures=False)
    return raybench.load_results(out)


@pytest.mark.parametrize("path", ["results.csv", "trials.csv", "report/verdicts.csv"])
def test_a_table_has_what_its_csv_file_has(results, path):
    written = pd.read_csv(results.path / path)
    table = results.table(Path(path).stem)
    assert len(written) and list(table.columns[: written.shape[1]]) == list(written.columns)
    for column in written:
        if written[column].dtype.kind in "if" and written[column].notna().any():
            assert table[column].dtype.kind in "if"
            assert table[column].astype(float).tolist() == pytest.approx(written[column].tolist(), nan_ok=True)
        else:
            ours, theirs = (each[column].astype("string").fillna("") for each in (table, written))
            assert ours.equals(theirs)


@pytest.mark.parametrize("name", NAMES[:3])
def test_each_hyperparameter_has_a_column(results, name):
    table = results.table(name)
    for row in table.to_dict("records"):
        params = json.loads(row["params"])
        assert {key: row[key] for key in params} == params
    assert table.query("optimizer == 'sgd'")["beta1"].isna().all()
    dtypes = table.dtypes[["seed", "optimizer", "lr", "train.batch_size"]]
    assert list(map(str, dtypes)) == ["int64", "string", "float64", "Int64"]


def test_each_curve_ends_where_its_trial_does(results):
    curves = results.table("curves")
    ends = results.table("trials").merge(curves.groupby("trial").tail(1), on="trial", validate="one_to_one")
    assert len(ends) == len(results.trials)
    assert (ends["step"] == ends["steps"]).all() and ends["validation_loss"].equals(ends["objective"])
    winners = [f"{search.cell}/{search.winner}" for search in results.searches if search.winner is not None]
    assert curves[curves["trial"].isin(winners)]["validation_bleu"].notna().all()


def test_an_unknown_name_gets_the_known_ones(results):
    with pytest.raises(raybench.BadInput, match=r"'trial'\. Did you mean 'trials'\? .*results, trials, curves, verd"):
        results.table("trial")


@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_has_only_begun_has_the_columns_and_no_rows(tmp_path, name):
    journal = simulate(tmp_path, SIMULATED) / "journal.jsonl"
    whole = raybench.load_results(tmp_path).table(name)
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[: len(lines) // 2]))
    assert len(raybench.load_results(tmp_path).table(name)) < len(whole)
    journal.write_text("".join(lines[:2]))
    empty = raybench.load_results(tmp_path).table(name)
    assert empty.empty and "dataset" in empty
    assert empty.dtypes.equals(whole.dtypes[: empty.shape[1]])


def test_a_diverged_trial_has_no_numbers(tmp_path):
    results = raybench.load_results(simulate(tmp_path, SIMULATED, lambda *_: math.inf))
    curves = results.table("curves")
    assert len(curves) and curves["diverged"].all() and curves["validation_loss"].isna().all()
    assert results.table("trials")["objective"].dtype == float


def test_text_is_not_escaped_and_no_hyperparameter_hides_a_column(tmp_path):
    changes = {"optimizers": ["sgd", "adam"], "search.joint": True, "train.evals": 1, "metrics": ["loss"]}
    journal = run_in_process(tmp_path / "out", changes | {"strategies": "random", "train.steps": 1}).folder.journal
    journal.write_text(journal.read_text().replace("synthetic-en-de", "=corpus"))
    trials = raybench.load_results(journal.parent).table("trials")
    assert set(trials["dataset"]) == {"=corpus"}
    assert set(trials["optimizer"]) == {"sgd+adam"} and set(trials["params_optimizer"]) <= {"sgd", "adam"}


def test_a_folder_of_the_first_format_has_tables():
    results = raybench.load_results(Path(__file__).parent / "fixtures/format-1/folder")
    tables = {name: results.table(name) for name in NAMES}
    assert len(tables["results"]) == len(results.searches) > 0
    assert tables["trials"]["lr"].tolist() == [trial.params["lr"] for trial in results.trials]
    assert set(tables["curves"]["trial"]) == {trial.id for trial in results.trials}


def test_pandas_is_imported_only_for_a_table(results):
    code = f"import raybench, sys; raybench.load_results({str(results.path)!r}).answer; print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
