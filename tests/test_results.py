import shutil

import pytest
from helpers import TINY, command, read_csv, run_in_process

import raybench


def test_results_print_as_the_report_does_and_lead_to_their_files(tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow
    run_in_process(tmp_path, {})
    results = raybench.load_results(tmp_path)
    assert str(results).startswith("Use adam") and str(results) in command("report", tmp_path).out
    assert len(read_csv(results.path / "results.csv")) == len(results.searches) == 2
    assert results.best_model() == results.best_model("synthetic-en-de") == tmp_path / "models/synthetic-en-de"

    shutil.rmtree(tmp_path / "models")
    with pytest.raises(raybench.BadInput, match="has no model for synthetic-en-de"):
        results.best_model()


def test_the_best_model_of_several_datasets_needs_a_name(tmp_path):
    (tmp_path / "own.csv").write_text("en,de\n" + "".join(f"cat {n},Katze {n}\n" for n in range(60)))
    own = {"name": "own", "path": str(tmp_path / "own.csv"), "source": "en", "target": "de"}
    run_in_process(tmp_path / "out", {"data": [TINY["data"], own], "modes": "default"})
    results = raybench.load_results(tmp_path / "out")
    assert (results.best_model("own") / "model.safetensors").is_file()
    for name in (None, "other"):
        with pytest.raises(raybench.BadInput, match=r"one of the datasets .*: synthetic-en-de, own"):
            results.best_model(name)
