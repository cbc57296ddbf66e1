"""A winner's final is scored from the weights that its trial kept, and equals one that is trained again."""

import pytest
from helpers import TINY, command, read_csv, run_in_process

from raybench.spec import loading

SPEC = {"strategies": "auto", "train.evals": 3}
NO_ROOM = {"resources.disk": "1kB"}
TIMES = {"curve": {"__all__": {"train_seconds", "eval_seconds"}}, "target_tokens_per_second": True}


def outcome(results):
    finals = {key: final.model_dump(exclude=TIMES) for key, final in results.finals.items()}
    outputs = {path.name: path.read_bytes() for path in results.folder.outputs.iterdir()}
    model = (results.folder.models / "synthetic-en-de/model.safetensors").read_bytes()
    return finals, outputs, model, read_csv(results.folder.results)


def steps_on_finals(results):
    return sum(job.final_steps for job in results.work)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"optimizers": "schedule_free_adamw"},
        {"optimizers": "prodigy", "train.schedule": "cosine", "strategies": "successive_halving"},
        {"search.objective": "bleu", "search.test_trials": True, "train.schedule": "raise_on_plateau"},
    ],
)
def test_a_final_from_kept_weights_equals_a_second_training(tmp_path, overrides):
    kept = run_in_process(tmp_path / "kept", SPEC | overrides, lanes=2)
    again = run_in_process(tmp_path / "again", SPEC | overrides | NO_ROOM)
    assert (steps_on_finals(kept), steps_on_finals(again)) == (0, 9)
    assert outcome(kept) == outcome(again)


@pytest.mark.parametrize("damage", ["deleted", "torn"])
def test_a_winner_whose_weights_are_gone_is_trained_again(tmp_path, damage):
    def spoil(job):
        for path in (tmp_path / "spoilt/checkpoints").glob("weights-*-6.safetensors"):
            path.unlink() if damage == "deleted" else path.write_bytes(path.read_bytes()[:-8] + b"12345678")

    spoilt = run_in_process(tmp_path / "spoilt", SPEC, watch=spoil)
    assert steps_on_finals(spoilt) == 9
    assert outcome(spoilt) == outcome(run_in_process(tmp_path / "whole", SPEC))


def test_kept_weights_outlast_a_kill(tmp_path):
    jobs = []
    run_in_process(tmp_path / "whole", SPEC, watch=jobs.append)
    run_in_process(tmp_path / "killed", SPEC, stop_after=len(jobs) - 1)
    assert steps_on_finals(run_in_process(tmp_path / "killed", SPEC)) == 0


def test_only_the_leader_and_the_open_trial_keep_theirs(tmp_path):
    keepers = []

    def count(job):
        keepers.append(len({path.name.split("-")[1] for path in tmp_path.glob("checkpoints/weights-*")}))

    run_in_process(tmp_path, SPEC | {"strategies": "random", "search.budget": 6}, watch=count)
    assert max(keepers) == 2
    assert not (tmp_path / "checkpoints").exists()


def test_the_dry_run_counts_evaluations_finals_and_second_trainings(tmp_path):
    (tmp_path / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, SPEC)))
    printed = command("run", tmp_path / "spec.yaml", "--dry-run", "--out", tmp_path / "out").out
    assert "at most 9 evaluations of trials, over 108 pairs in all, for their loss" in printed
    assert f"2 winners and untrained models, which decode {12 * (3 + 1 + 1) + 12 * 2} pairs" in printed
    assert "again" not in printed
    tight = command("run", tmp_path / "spec.yaml", "--dry-run", "--out", tmp_path / "out", "--set=resources.disk=1kB")
    assert "and 9 to train winners again" in tight.out
