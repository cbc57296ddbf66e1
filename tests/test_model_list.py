"""`model` as a list: several models in one study, each at its own tuned settings."""

import json
import shutil
import statistics
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import TINY, command, read_csv, run_in_process

import raybench
from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadInput
from raybench.report.evidence import Evidence
from raybench.report.merging import merge
from raybench.report.statistics import paired_interval
from raybench.report.verdicts import verdicts
from raybench.results.index import FolderIndex
from raybench.spec import loading, yaml
from raybench.training.trainer import Trainer

DATA = "synthetic-en-de"
WIDE = TINY["model"] | {"units": 16}
NARROW = TINY["model"] | {"units": 4}
BOTH = [{"name": "wide"} | WIDE, {"name": "narrow"} | NARROW]
SMALL = {
    "data.limit": {"train": 40, "validation": 6, "test": 4},
    "optimizers": ["sgd", "adam"],
    "strategies": "random",
    "search.budget": 2,
    "train.steps": 3,
    "train.evals": 1,
    "metrics": ["chrf"],
    "seeds": [1, 2],
}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("compared"), SMALL | {"model": BOTH})


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("alone"), SMALL | {"model": NARROW, "report.metric": "chrf"})


@pytest.fixture
def trained_units(monkeypatch):
    """The size of the model in every update of any training."""
    units, update = [], Trainer._update
    monkeypatch.setattr(Trainer, "_update", lambda self: (units.append(self.recipe.model.units), update(self)))
    return units


def test_a_listed_model_has_the_results_and_verdicts_that_it_has_alone(compared, alone):
    listed = [row for row in read_csv(compared.folder.results) if row.pop("model") == "narrow"]
    assert listed == read_csv(alone.folder.results)
    own = [each.interval for each in verdicts(Evidence(compared)) if each.model == "narrow"]
    assert own and own == [each.interval for each in verdicts(Evidence(alone))]
    assert f"{DATA}/narrow/adam/basic/random/1/0" in [trial.id for trial in compared.trials]


def test_one_model_is_stored_without_a_name(alone):
    start = json.loads(alone.folder.journal.read_text().splitlines()[1])
    assert start["cells"][0] == [DATA, "untrained", "default", "none", 1] and start["spec"]["model"]["units"] == 4


def test_models_are_compared_on_test_by_their_text_at_the_settings_that_lead_on_validation(tmp_path):
    # Adam is listed second and is the dearer. It leads on validation in both models, and is behind on test.
    validation = {(16, "sgd"): 20, (16, "adam"): 40, (4, "sgd"): 10, (4, "adam"): 30}
    test = {(16, "sgd"): [60, 61], (16, "adam"): [35, 38], (4, "sgd"): [50, 55], (4, "adam"): [30, 31]}

    def hear(job, update):
        if update.final and job.recipe.length:
            arm = job.recipe.model.units, job.recipe.optimizer
            update.final.validation["chrf"] = validation[arm]
            update.final.test["chrf"] = test[arm][job.recipe.seed - 1]

    results = run_in_process(tmp_path, SMALL | {"model": BOTH, "modes": "default"}, hear=hear)
    [comparison] = [each for each in verdicts(Evidence(results)) if each.question == "model"]
    assert comparison.sides == ("wide", "narrow")
    assert comparison.interval == pytest.approx(paired_interval([35 - 30, 38 - 31], 1, "anytime"))


def test_the_answer_the_saved_model_and_best_yaml_name_one_model(compared):
    answer = raybench.load_results(compared.folder.root).answer
    assert answer.metric == "chrf" and answer.lines[0].startswith(f"Use the model {answer.model} and ")
    best = loading.load(compared.folder.best_spec)
    assert not best.lists_models and best.model == loading.load(TINY, {"model": BOTH}).models[answer.model]
    assert best.optimizers[0].fixed == answer.settings


@pytest.mark.parametrize(("wide", "narrow", "choice"), [(30, 10, "wide"), (30, 29.9, "narrow")])
def test_the_race_takes_the_better_model_or_the_smaller_of_two_equals(tmp_path, wide, narrow, choice):
    def hear(job, update):
        if update.final and job.recipe.length:
            score = {16: wide, 4: narrow}[job.recipe.model.units] + job.recipe.seed % 3
            update.final.validation["chrf"] = score
            update.final.by_pair["validation"].blocks["chrf"] = [score] * 6

    changes = SMALL | {"model": BOTH, "optimizers": "adam", "modes": "default", "seeds": "auto"}
    results = run_in_process(tmp_path, changes, hear=hear, lanes=2)
    answer = raybench.load_results(tmp_path).answer
    assert (answer.model, answer.decided, answer.seeds) == (choice, True, 3)
    baselines = [search.cell for search in results.searches if search.cell.optimizer == "untrained"]
    assert len(set(baselines)) == 2 * 4


def test_a_folder_of_one_model_grows_into_a_list_and_trains_only_the_new_one(tmp_path, alone, compared, trained_units):
    shutil.copytree(alone.folder.root, tmp_path / "grown")
    grown = run_in_process(tmp_path / "grown", SMALL | {"model": BOTH})
    assert set(trained_units) == {16} and grown.searches == compared.searches
    trained_units.clear()
    assert command("train", tmp_path / "grown", "--trial", grown.earlier_trials[0].id).status == 0
    assert set(trained_units) == {4}
    for models, cause in (
        (BOTH[:1], "model had 'narrow', which is now left out"),
        ([BOTH[0], BOTH[1] | {"units": 6}], "model.narrow.units was 4, and is now 6"),
        (WIDE, "model was a list of wide, narrow, and is now the LSTM alone"),
    ):
        with pytest.raises(BadInput, match=cause):
            run_in_process(tmp_path / "grown", SMALL | {"model": models})


def test_a_range_and_a_default_go_to_the_models_that_have_them(tiny_t5):
    changes = {"model": [BOTH[0], {"name": "t5", "pretrained": str(tiny_t5)}], "modes": "full"}
    plan = make_plan(prepare(loading.load(TINY, changes | {"search.space.model.units.choice": [4, 8]})))
    searches = {search.cell.model: search for search in plan.searches if search.strategy}
    assert "model.units" in searches["wide"].problem.space and "model.units" not in searches["t5"].problem.space
    assert (searches["wide"].recipe.train.clip, searches["t5"].recipe.train.clip) == (5, 0)


def test_a_list_reads_back_and_takes_set_by_name_or_for_all():
    spec = loading.load(TINY, {"model": BOTH, "model.wide.units": 20, "model.dropout": 0.5})
    assert [(model.units, model.dropout) for model in spec.models.values()] == [(20, 0.5), (4, 0.5)]
    assert loading.load(loading.to_document(spec)) == loading.load(spec) == spec


def test_setting_a_key_of_lora_gives_no_other_model_an_adapter():
    models = [{"name": "whole", "pretrained": "a/b"}, {"name": "adapted", "pretrained": "a/c", "lora": True}]
    whole, adapted = loading.load(TINY, {"model": models, "model.lora.rank": 3}).models.values()
    assert whole.lora is None and adapted.lora.rank == 3


def test_turning_lora_off_removes_the_ranges_that_would_turn_it_on_again():
    searched = {"model": {"pretrained": "a/b", "lora": True}, "search.space.model.lora.rank.choice": [2, 4]}
    assert loading.load(TINY, searched).search.space
    assert not loading.load(TINY, searched | {"model.lora": False}).search.space


def test_a_name_that_is_another_entrys_index_changes_neither():
    with pytest.raises(BadInput, match="0 is one entry's name, and another's index"):
        loading.load(TINY, {"model": [BOTH[0], BOTH[1] | {"name": "0"}], "model.0.units": 6})


@pytest.mark.parametrize("entry", ["0", "theirs"])
def test_a_class_that_the_user_names_replaces_that_of_a_lone_entry(entry):
    spec = loading.load({"model": {"name": "theirs", "class": "theirs:Model"}}, {f"model.{entry}.class": "mine:Model"})
    assert spec.model.constructor == "mine:Model"


def test_an_own_class_in_a_list_keeps_its_own_defaults_and_keys_before_it_is_imported(tiny_t5, tmp_path):
    code = Path(__file__).with_name("own_transformer.py").read_text()
    (tmp_path / "own.py").write_text(code.replace("    layers: int = 2", "    layers: int = 1\n    default_clip = 0.5"))
    own = {"name": "own", "class": f"{tmp_path}/own.py:Transformer", "width": 8, "vocabulary": "words"}
    keys = TINY | {
        "model": [own, {"name": "t5", "pretrained": str(tiny_t5), "lora": True}],
        "modes": "full",
        "train": {"steps": 1},
        "search": {"space": {"model.lora.rank": {"choice": [1, 2]}}},
    }
    raybench.train(raybench.Experiment(**keys), out=tmp_path / "model")
    assert loading.load(tmp_path / "model/spec.yaml").train.clip == 0.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"report": {"metric": "loss"}}, "report.metric: the loss can't compare several models"),
        ({"search": {"objective": "loss"}}, "search.objective: the loss can't compare several models"),
        ({"metrics": ["loss"]}, "List a metric of the text"),
        ({"model": [BOTH[0], NARROW]}, "model.1: each model of a list is a mapping with a name"),
        ({"model": [BOTH[0], NARROW | {"name": "Wide"}]}, "two models are called Wide"),
        ({"model": [BOTH[0], WIDE | {"name": "twin"}]}, "twin is the same model as wide"),
        ({"model": [{"name": "google-t5/t5-small"}]}, "goes in `pretrained`"),
        ({"model": [BOTH[0], BOTH[1] | {"unit": 3}]}, "model.1.unit: unknown key"),
        ({"model": [BOTH[0], BOTH[1] | {"family": "lstn"}]}, "model.1.family: unknown family"),
        ({"model": []}, "list 1 to 20 models"),
        ({"search": {"space": {"model.unit": {"int": [2, 4]}}}}, "Did you mean 'model.units'"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, changes, message):
    (tmp_path / "spec.yaml").write_text(yaml.dump(json.loads(json.dumps(TINY | {"model": BOTH} | changes))))
    refusal = command("run", tmp_path / "spec.yaml", "--dry-run", "--out", tmp_path / "out")
    assert refusal.status == 2 and message in refusal.err and "spec.yaml, line" in refusal.err


def test_the_report_refuses_the_loss_too(compared, tmp_path):
    refusal = command("report", compared.folder.root, "--set", "report.metric=loss", "--out", tmp_path)
    assert refusal.status == 2 and "the loss can't compare several models" in refusal.err


def test_the_report_has_the_models_beside_their_cost_and_then_each_one_alone(compared, alone, tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.report.writing._FIGURES", ["model_cost", "learning_rate"])
    printed = command("report", compared.folder.root, "--out", tmp_path / "both").out
    command("report", alone.folder.root, "--out", tmp_path / "alone")
    assert "The models, on" in printed and "Model (each at its own best settings)" in printed

    rows = {row["model"]: row for row in read_csv(tmp_path / f"both/tables/models-{DATA}.csv")}
    weights = safetensors.torch.load_file(alone.folder.models / DATA / "model.safetensors")
    millions = sum(map(torch.numel, weights.values())) / 1e6
    assert float(rows["narrow"]["million parameters"]) == pytest.approx(millions, rel=0.03)  # vocabularies differ
    assert list(rows) == ["wide", "narrow"] and float(rows["wide"]["seconds"]) > 0 and "loss mean" not in rows["wide"]
    for name in ("scores", "verdicts", "hyperparameters"):
        listed = read_csv(tmp_path / f"both/tables/{name}-{DATA}-narrow.csv")
        assert listed == read_csv(tmp_path / f"alone/tables/{name}-{DATA}.csv")
    figures = {path.stem for path in (tmp_path / "both/figures").iterdir()}
    assert figures == {f"model_cost-{DATA}", f"learning_rate-{DATA}-wide", f"learning_rate-{DATA}-narrow"}


def test_a_warm_start_takes_each_models_rate_from_its_like(compared, tiny_t5):
    models = [BOTH[1], {"name": "t5", "pretrained": str(tiny_t5)}]
    changes = {"model": models, "strategies": "auto", "search.warm_start": str(compared.folder.root)}
    plan = make_plan(prepare(loading.load(TINY, SMALL | changes)))
    narrow, t5 = (plan.of_models[name].priors[DATA]["adam"] for name in ("narrow", "t5"))
    won = [s.params["lr"] for s in compared.searches if (s.cell.model, s.cell.optimizer) == ("narrow", "adam")]
    assert narrow.lr == pytest.approx(statistics.geometric_mean(won), rel=0.05) and t5.source == "measured"


def test_the_same_weights_with_another_chat_template_are_not_given_the_first_ones_results(tiny_llama, tmp_path):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    (other / "chat_template.jinja").write_text("Hello. " + (other / "chat_template.jinja").read_text())
    models = [{"name": path.name, "family": "causal", "pretrained": str(path)} for path in (tiny_llama, other)]
    with pytest.raises(BadInput, match=r"model.1: other has the same weights .* only another chat_template.jinja"):
        make_plan(prepare(loading.load(TINY, SMALL | {"model": models})))


def test_folders_whose_models_differ_only_in_a_chat_template_are_not_merged(tiny_llama, tmp_path):
    once = SMALL | {"optimizers": "sgd", "modes": "default", "seeds": 1, "train.steps": 1}
    for name in ("one", "same", "other"):
        model = shutil.copytree(tiny_llama, tmp_path / "models" / name)
        if name == "other":
            (model / "chat_template.jinja").write_text("Hello. " + (model / "chat_template.jinja").read_text())
        entry = {"name": name, "family": "causal", "pretrained": str(model)}
        run_in_process(tmp_path / name, once | {"model": [entry, BOTH[1]]})

    def merged(*names):
        return merge({name: FolderIndex.read(tmp_path / name) for name in names})

    assert list(merged("one", "same").start.models) == ["one", "narrow", "same"]
    with pytest.raises(BadInput, match=r"other has the same weights .* only another chat_template.jinja"):
        merged("one", "other")


@pytest.mark.parametrize("had_one", [True, False])
def test_a_study_does_not_go_on_after_a_chat_template_is_added_or_deleted(tiny_llama, tmp_path, had_one):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    places = [model / "chat_template.jinja", tmp_path / "elsewhere"]
    if not had_one:
        places[0].rename(places[1])
        places.reverse()
    once = SMALL | {"optimizers": "sgd", "modes": "default", "train.steps": 1}
    once |= {"model": {"family": "causal", "pretrained": str(model)}}
    run_in_process(tmp_path / "out", once | {"seeds": [1]})
    places[0].rename(places[1])
    with pytest.raises(BadInput, match=r"its pretrained model's chat_template.jinja changed"):
        run_in_process(tmp_path / "out", once | {"seeds": [1, 2]})


def test_a_ban_on_repeats_that_holds_back_only_the_causal_model_is_warned_of(tiny_llama, caplog):
    models = [BOTH[1], {"name": "llama", "family": "causal", "pretrained": str(tiny_llama)}]
    make_plan(prepare(loading.load(TINY, SMALL | {"model": models, "generate.no_repeat_ngram_size": 3})))
    assert "keeps llama from copying the source" in caplog.text and "repetition_penalty" not in caplog.text


def test_a_model_that_becomes_an_entry_must_have_the_files_that_it_had(tiny_t5, tmp_path):
    t5 = shutil.copytree(tiny_t5, tmp_path / "t5")
    once = SMALL | {"optimizers": "sgd", "modes": "default", "seeds": 1}
    run_in_process(tmp_path / "out", once | {"model": {"pretrained": str(t5)}})
    config = json.loads((t5 / "config.json").read_text())
    (t5 / "config.json").write_text(json.dumps(config | {"dropout_rate": 0.5}))
    models = [BOTH[1], {"name": "t5", "family": "seq2seq", "pretrained": str(t5)}]
    with pytest.raises(BadInput, match=r"its pretrained model's config.json changed"):
        run_in_process(tmp_path / "out", once | {"model": models})
