"""`raybench train --out` and `raybench.train`: the kept model, resuming, and what is never overwritten."""

import json
import shutil

import pytest
from filelock import FileLock
from helpers import TINY, Killed, command, run_in_process
from safetensors.torch import load_file

import raybench
from raybench.corpora import grammar
from raybench.spec import loading
from raybench.training.trainer import Trainer

SHORT = {"train.evals": 3, "train.schedule": "linear", "optimizers.adam.fixed.lr": 0.05, "resources.threads": 1}


def weights_in(folder):
    return {name: tensor.tolist() for name, tensor in load_file(folder / "model.safetensors").items()}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train(out, changes=None, **options):
    return raybench.train(TINY, out, overrides=SHORT | (changes or {}), progress=False, **options)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained") / "model")


@pytest.fixture
def steps(monkeypatch):
    """Lists the steps that are taken, and kills the training before step `steps.kill_at`."""

    class Steps(list):
        kill_at = None

    taken, update = Steps(), Trainer._update

    def counted(self):
        if self.step == taken.kill_at:
            taken.kill_at = None
            raise Killed
        taken.append(self.step)
        update(self)

    monkeypatch.setattr(Trainer, "_update", counted)
    return taken


def test_best_yaml_gives_the_runs_own_model_and_so_does_its_trial(tmp_path):
    run_in_process(tmp_path / "run", {"train.evals": 3, "search.budget": 2, "strategies": "random"})
    results = raybench.load_results(tmp_path / "run")
    outcome = command("train", results.path / "best.yaml", "--out", tmp_path / "again")
    assert outcome.status == 0 and "will not be kept" not in outcome.err
    assert f"Training with adam (lr {results.answer.settings['lr']:.3g}, seed 1) for 9 steps" in outcome.err
    assert weights_in(tmp_path / "again") == weights_in(results.best_model())

    [winner] = [trial for trial in results.trials if trial.params["lr"] == results.answer.settings["lr"]]
    repeated = raybench.train(results.path, tmp_path / "trial", trial=winner.id, progress=False)
    from_its_spec = raybench.train(repeated.path / "spec.yaml", tmp_path / "spec", progress=False)
    assert weights_in(repeated.path) == weights_in(from_its_spec.path) == weights_in(results.best_model())

    before = files_in(results.path)
    for theirs in (results.path, results.best_model()):
        assert "Give --out a new folder" in command("train", results.path / "best.yaml", "--out", theirs).err
    assert files_in(results.path) == before
    assert "will not be kept" in command("train", results.path / "best.yaml", "--set", "train.steps=1").err


def test_the_kept_model_has_the_scores_that_were_reported(undisturbed):
    assert raybench.evaluate(undisturbed, TINY["data"], metrics="bleu") == {"bleu": undisturbed.test["bleu"]}
    assert raybench.evaluate(undisturbed, TINY["data"], metrics="loss")["loss"] == pytest.approx(
        undisturbed.test["loss"]
    )
    assert not (undisturbed.path / "unfinished-training").exists()


@pytest.mark.parametrize(
    ("kill_at", "every", "resumed_at"), [(2, "1h", 0), (5, "1h", 3), (6, "0.000001s", 6), (8, "0.000001s", 8)]
)
def test_a_killed_training_goes_on_to_the_same_model(undisturbed, steps, tmp_path, kill_at, every, resumed_at):
    steps.kill_at = kill_at
    with pytest.raises(Killed):
        train(tmp_path, {"resources.checkpoint_every": every})
    if resumed_at:
        with pytest.raises(raybench.BadInput, match="has not finished"):
            raybench.generate(tmp_path, ["a"])
        with pytest.raises(raybench.BadInput, match=r"unfinished: train.steps was 9, and is now 12"):
            train(tmp_path, {"train.steps": 12})
    steps.clear()
    resumed = train(tmp_path)
    assert steps == list(range(resumed_at, 9))
    assert weights_in(resumed.path) == weights_in(undisturbed.path) and resumed.test == undisturbed.test
    assert [(one.train_loss, one.scores) for one in resumed.curve] == [
        (one.train_loss, one.scores) for one in undisturbed.curve
    ]


def test_the_time_limit_saves_and_stops(undisturbed, steps, tmp_path):
    with pytest.raises(raybench.TimeUp):
        train(tmp_path, {"resources.time_limit": "0.000001s"})
    assert weights_in(train(tmp_path).path) == weights_in(undisturbed.path) and steps == list(range(9))


def test_a_finished_model_is_neither_trained_again_nor_replaced(undisturbed, steps, tmp_path):
    folder = shutil.copytree(undisturbed.path, tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    before = files_in(folder)
    assert train(folder).test == undisturbed.test
    with pytest.raises(raybench.BadInput, match=r"another model: .*lr was 0.05, and is now 0.01"):
        train(folder, {"optimizers.adam.fixed.lr": 0.01})
    assert files_in(folder) == before and not steps


def test_a_model_is_not_handed_back_after_its_chat_template_is_edited(tiny_llama, tmp_path):
    llama = shutil.copytree(tiny_llama, tmp_path / "llama")
    spec = TINY | {"model": {"family": "causal", "pretrained": str(llama)}}

    def train_llama():
        return raybench.train(spec, tmp_path / "out", overrides={"train.steps": 1, "train.evals": 1}, progress=False)

    assert train_llama().test == train_llama().test
    (llama / "chat_template.jinja").write_text("Hello. " + (llama / "chat_template.jinja").read_text())
    with pytest.raises(raybench.BadInput, match="another model: its data, pretrained model or code differ"):
        train_llama()


def test_a_folder_in_use_is_refused_and_a_diverged_training_leaves_nothing(tmp_path):
    with pytest.raises(raybench.RaybenchError, match="diverged"):
        train(tmp_path, {"optimizers": [{"name": "sgd", "fixed": {"lr": 1e9}}]})
    assert not any(tmp_path.iterdir())
    with FileLock(tmp_path / "unfinished-training/lock"), pytest.raises(raybench.BadInput, match="another training is"):
        train(tmp_path)


def test_a_training_that_diverges_late_keeps_its_best_model(tmp_path, monkeypatch):
    two_evaluations = {"train.steps": 4, "train.evals": 2, "train.schedule": "constant"}
    train(tmp_path / "stopped", two_evaluations | {"train.steps": 2, "train.evals": 1})
    update = Trainer._update

    def ruin_the_last_step(trainer):
        if trainer.step == 3:
            trainer.parameters[-1].detach().fill_(float("nan"))
        return update(trainer)

    monkeypatch.setattr(Trainer, "_update", ruin_the_last_step)
    for _ in range(2):
        with pytest.raises(raybench.RaybenchError, match=r"diverged by step 4\. Its best model .* of step 2, is kept"):
            train(tmp_path / "diverged", two_evaluations)
    assert weights_in(tmp_path / "diverged") == weights_in(tmp_path / "stopped")


@pytest.mark.parametrize("names", [["all"], ["train", "validation", "test"]])
def test_all_data_trains_on_all_but_a_test_file_and_keeps_the_last_step(names, steps, tmp_path):
    pairs = list({pair[0]: pair for pair in grammar.generate()["train"]}.values())
    (tmp_path / "corpus").mkdir()
    for index, name in enumerate(names):
        records = [json.dumps({"en": pair[0], "de": pair[1]}) for pair in pairs[40 * index : 40 * (index + 1)]]
        (tmp_path / f"corpus/{name}.jsonl").write_text("\n".join(records))
    data = {"path": str(tmp_path / "corpus"), "source": "en", "target": "de", "limit": {"train": 16}}
    (tmp_path / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, SHORT | {"data": data, "train.steps": 4})))

    outcome = command("train", tmp_path / "spec.yaml", "--all-data", "--out", tmp_path / "model", "--json")
    result, trained_on = json.loads(outcome.out), 40 if names == ["all"] else 80
    assert f"{trained_on} train, 0 validation" in outcome.err
    assert len(steps) == result["best_step"] == 2 * trained_on // 8  # the two epochs that 4 steps were
    assert result["best_validation"] == {} and bool(result["test"]) == ("test" in names)
    if result["test"]:
        scored = raybench.evaluate(tmp_path / "model", data, metrics="loss")
        assert scored["loss"] == pytest.approx(result["test"]["loss"])
    asked = raybench.train(tmp_path / "spec.yaml", tmp_path / "short", overrides={"train.steps": 3}, all_data=True)
    assert asked.best_step == 3
