"""The optimizer study's scripts, against the numbers of its protocol."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from corpus_files import served_once, sizes
from helpers import command

from raybench.corpora import unseen
from raybench.corpora.dataset import SPLITS
from raybench.corpora.downloads import Download, fetch
from raybench.corpora.named import CORPORA
from raybench.corpora.reading import read_corpus
from raybench.engine import spaces, spec_checks
from raybench.engine.plan import make_plan, prepare, recipe_for
from raybench.spec import loading
from raybench.spec.data import Data

EXPERIMENTS = Path(__file__).parent.parent / "experiments"
SCRIPTS = ["full_mode", "basic_mode", "sgd_20_epochs"]
STRATEGIES = ["random", "successive_halving", "hyperband", "asha", "tpe"]


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Gives the spec that a script would run."""

    def spec_of(name, *arguments):
        asked = []
        monkeypatch.setattr("raybench.cli.commands.run.command", asked.append)
        monkeypatch.setattr("sys.argv", [name, *arguments])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(EXPERIMENTS / f"{name}.py"), run_name="__main__")
        return loading.load(asked[0].spec, asked[0].overrides)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    return spec_of


def ranges(spec):
    [mode] = spec.modes
    return {
        one.entry.name: {key: (values.scale, *values.bounds) for key, values in one.space(mode).items()}
        for one in spaces.optimizer_entries(spec)
    }


def test_the_study_has_its_corpora_and_lengths_before_any_is_downloaded(script):
    spec, corpora = spec_checks.settle(script("full_mode"), download=False)
    found = {}
    for corpus in corpora:
        dataset = corpus.draw(1)
        recipe = recipe_for(spec, dataset, spaces.optimizer_entries(spec)[0], 1)
        assert len(recipe.grid) == 5 * 3
        found[corpus.name] = [*(len(dataset.splits[split]) for split in SPLITS), recipe.steps]
    assert found == {
        "cnn_dailymail": [30000, 3000, 3000, 5 * 469],
        "xsum": [30000, 3000, 3000, 5 * 469],
        "samsum": [14732, 818, 819, 5 * 231],
        "iwslt2017": [3 * 10000, 888 + 890 + 914, 8079 + 8597 + 1678, 5 * 469],
        "flores200": [3 * 1607, 3 * 201, 3 * 201, 5 * 76],
    }
    assert (spec.seeds, spec.strategy_names, spec.search.budget) == ([1, 10, 100, 1000], STRATEGIES, 10)
    assert (spec.train.batch_size, spec.train.clip, spec.train.schedule) == (64, 0, "constant")
    assert (spec.model.pretrained, spec.model.max_source_tokens) == ("google-t5/t5-small", 512)
    assert [metric.name for metric in spec.metrics] == ["loss", "rouge1", "rouge2", "bertscore"]
    assert spec.metrics[-1].options["model"] == "microsoft/deberta-large-mnli"
    assert not spec.train.loss_on_padding and spec.generate.max_new_tokens is None


def test_as_published_restores_the_protocol(script):
    spec = script("full_mode", "--as-published")
    rate = {"lr": ("log", 1e-7, 1e-3)}
    adam = rate | {"beta1": ("linear", 0.8, 0.95), "beta2": ("linear", 0.9, 0.99999), "eps": ("log", 1e-9, 1e-7)}
    assert ranges(spec) == {
        "sgd": rate,
        "sgdm": rate | {"momentum": ("linear", 0.7, 0.99999)},
        "adam": adam,
        "adamw": adam,
        "nadam": adam | {"momentum_decay": ("linear", 1e-4, 1e-2)},
    }
    assert [one.untuned["weight_decay"] for one in spaces.optimizer_entries(spec)] == [0, 0, 0, 0.01, 0]
    assert (spec.strategy_names, spec.search.budget, spec.resources.precision) == (["tpe"], 30, "fp32")
    assert (spec.train.loss_on_padding, spec.generate.max_new_tokens) == (True, 21)
    assert [metric.options.get("ascii") for metric in spec.metrics] == [True, True, None]


def test_basic_mode_differs_only_in_tuning_the_rate_alone(script):
    basic, full = script("basic_mode"), script("full_mode")
    assert basic.model_copy(update={"name": "full-mode", "modes": ["full"]}) == full
    assert all(list(space) == ["lr"] and space["lr"][2] >= 0.3 for space in ranges(basic).values())


def test_the_long_runs_differ_only_in_length_optimizers_and_corpora(script):
    long, full = script("sgd_20_epochs"), script("full_mode")
    train = full.train.model_copy(update={"epochs": 20, "evals": 20 * 3})
    changed = {"data": full.data[:3], "optimizers": full.optimizers[:2], "modes": ["basic", "full"], "train": train}
    assert long == full.model_copy(update={"name": "sgd-20-epochs", **changed})


def test_each_variant_has_a_folder_of_its_own_whatever_the_order_of_the_flags(script):
    flags = [[], ["--smoke"], ["--as-published"], ["--smoke", "--as-published"]]
    assert len({script(name, *given).name for name in SCRIPTS for given in flags}) == 12
    both = script("full_mode", "--as-published", "--smoke")
    assert both == script("full_mode", "--smoke", "--as-published")
    assert (both.name, both.search.budget, both.model.family) == ("full-mode-smoke-as-published", 30, "lstm")


def test_the_command_line_comes_last(script):
    sets = ["--set", "metrics=bleu", "--set", "model.family=t5", "--set", "train.epochs=1", "--time-limit", "6h"]
    spec = script("full_mode", *sets, "--smoke", "--as-published")
    assert [metric.model_dump() for metric in spec.metrics] == [{"name": "bleu"}]
    assert (spec.model.pretrained, spec.train.steps, spec.train.epochs) == ("google-t5/t5-small", None, 1)
    assert spec.resources.time_limit == 6 * 3600


def test_the_smoke_run_has_every_optimizer_and_strategy_and_a_rung_to_stop_at(script):
    searches = make_plan(prepare(script("full_mode", "--smoke"))).searches[1:]
    optimizers = ["sgd", "sgdm", "adam", "adamw", "nadam"]
    assert [search.cell[:4] for search in searches] == [
        ("synthetic-en-de", optimizer, "full", strategy) for optimizer in optimizers for strategy in STRATEGIES
    ]
    assert all(len(search.problem.rungs) > 1 for search in searches)


def test_the_studys_corpora_from_their_files_are_as_their_stand_ins_said(script, corpora):
    samsum, _, flores = script("full_mode").data[2:]
    # One of SAMSum's dialogues is empty.
    for data, folder, empty in ((samsum, "samsum", 1), (flores, "flores200_dataset", 0)):
        real = read_corpus(data.model_copy(update={"path": corpora / folder})).draw(1)
        train, *held_out = (len(real.splits[split]) for split in SPLITS)
        assert [train + empty, *held_out] == sizes(unseen.stand_in(data))
    assert real.directions[2].prefix == "translate English to Romanian: "


def test_what_is_on_disk_gets_no_stand_in(monkeypatch, tmp_path):
    (tmp_path / "corpus.7z").write_text("any")
    origin = [Download(served_once(tmp_path / "corpus.7z", monkeypatch))]
    monkeypatch.setitem(CORPORA, "samsum", replace(CORPORA["samsum"], origins={"": origin}))
    assert unseen.stand_in(Data(name="samsum")) and not unseen.stand_in(Data(name="samsum", path=tmp_path))
    fetch(origin)
    assert not unseen.stand_in(Data(name="samsum"))


def test_a_dry_run_downloads_no_corpus_and_no_metric(tiny_t5, monkeypatch, tmp_path):
    for name in ("corpora.downloads.fetch", "corpora.hub.parts", "engine.metric_checks.score"):
        monkeypatch.setattr(f"raybench.{name}", lambda *_: pytest.fail("it would download"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    sets = [f"model.pretrained={tiny_t5}", "optimizers=sgd", "strategies=random", "modes=basic", "seeds=1"]
    outcome = command("run", "optimizer-study", "--dry-run", "--out", tmp_path / "out", *(f"--set={s}" for s in sets))
    assert outcome.status == 0 and outcome.err.count("priced at its published size") == 5
    assert f"{10 * 5 * (469 + 469 + 231 + 469 + 76):,} for searches" in outcome.out
