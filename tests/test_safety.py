"""Other people's files and folders, changed experiments, and secrets."""

import io
import json
import pickle
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import TINY, command, run_in_process
from hypothesis import given
from hypothesis import strategies as st

import raybench
from raybench.errors import BadInput
from raybench.redaction import redact, without_secrets
from raybench.report.summary import summary
from raybench.results import journal
from raybench.results.rows import Setup
from raybench.spec import loading

SPEC = {"strategies": "random"}
MODEL = "models/synthetic-en-de"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("finished"), SPEC)


@pytest.fixture
def folder(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow
    return shutil.copytree(finished.folder.root, tmp_path / "leurs résultats")


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def edit_start(folder, change):
    header, start, *rest = (folder / "journal.jsonl").read_text().splitlines(keepends=True)
    change(start := json.loads(start))
    (folder / "journal.jsonl").write_text("".join([header, json.dumps(start) + "\n", *rest]))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def generate(model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("the dog sleeps\n"))
    return command("generate", model, "--set", "generate.max_new_tokens=3")


# Someone else's files


@pytest.mark.parametrize(
    "theirs",
    [
        {"journal.jsonl": "Dear diary"},
        {"journal.jsonl": '{"kind": "entry", "format": 1}\n'},
        {"journal.jsonl": "", "spec.yaml": "mine"},
        {"report/index.html": "mine"},
    ],
)
def test_a_run_leaves_someone_elses_folder_as_it_is(theirs, tmp_path):
    for name, text in theirs.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = files(tmp_path)
    outcome = command("run", "quickstart", "--out", tmp_path)
    assert outcome.status == 2 and "holds files that raybench didn't write" in outcome.err
    assert files(tmp_path) == before


def test_a_folder_whose_first_row_was_torn_is_taken_up(tmp_path):
    (tmp_path / "journal.jsonl").write_text('{"kind":"jour')
    assert run_in_process(tmp_path, {"modes": "default"}).searches
    (left := tmp_path / ".trials.csv.999999999.partial").touch()
    assert run_in_process(tmp_path, {"modes": "default"}).searches and not left.exists()


def test_a_users_files_within_a_results_folder_stay(folder):
    mine = [folder / name for name in ("notes.md", "report/tables/mine.csv", "outputs/a.jsonl", "models/mine/a")]
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    run_in_process(folder, SPEC | {"seeds": [1, 2]})
    assert command("report", folder).status == command("report", folder).status == 0
    assert all(path.read_text() == "mine" for path in mine)


@pytest.mark.parametrize(
    ("name", "theirs"), [("report", "tables/all.tex"), ("report", "summary.md"), ("replay", "strategies.csv")]
)
def test_a_report_or_replay_replaces_no_file_of_anothers(name, theirs, folder, tmp_path):
    (out := tmp_path / "paper" / theirs).parent.mkdir(parents=True)
    out.write_text("mine")
    outcome = command(name, folder, "--out", tmp_path / "paper")
    assert outcome.status == 2 and f"{theirs} is not from a raybench report" in outcome.err
    assert files(tmp_path / "paper") == {out: b"mine"}


@pytest.mark.parametrize("name", ["run", "report", "replay"])
def test_a_bucket_as_out_points_to_storage(name, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = command(name, "quickstart" if name == "run" else folder, "--out", "s3://key:hunter2@bucket/results")
    assert outcome.status == 2 and "resources.storage" in outcome.err and "hunter2" not in outcome.err
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("link", ["report", "report/tables", "logs/mlflow.log", "mlflow.db", "checkpoints", "outputs"])
def test_nothing_is_written_through_a_link_that_leads_outside(link, folder, tmp_path):
    (home := tmp_path / "home").mkdir()
    shutil.rmtree(folder / link, ignore_errors=True)
    (folder / link).parent.mkdir(exist_ok=True)
    (folder / link).symlink_to(home / "file" if "." in link else home)
    for arguments in (["run", "quickstart", "--out"], ["report"], ["replay"], ["ui"], ["track"]):
        assert "is a link that leads out" in command(*arguments, folder).err
    assert not list(home.iterdir())


def test_no_name_in_a_folder_reaches_outside_it(folder, tmp_path, monkeypatch):
    (victim := tmp_path / "victim.csv").write_text("mine")
    (folder / "report").mkdir()
    (folder / "report/raybench-files.json").write_text(json.dumps({"report": ["../../victim.csv", str(victim)]}))
    edit_start(folder, lambda start: start.update(name=".."))
    assert command("report", folder).status == 0 and victim.read_text() == "mine"
    monkeypatch.chdir(tmp_path)
    assert command("report", folder, f"{folder}/.").status == 0
    assert [path.relative_to(tmp_path).parts[:2] for path in tmp_path.glob("reports/*/index.html")] == [
        ("reports", "_.")
    ]


# Someone else's code


@pytest.fixture
def trap(tmp_path):
    """A script that leaves a file beside itself if it runs."""
    (script := tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom torch.optim import Adam\n")
    return script


@pytest.mark.parametrize("kind", ["class", "evaluate", "name", "model"])
def test_opening_a_folder_imports_nothing_that_it_names(kind, folder, finished, trap, monkeypatch):
    def plant(start):
        if kind == "class":
            start["spec"]["optimizers"][0]["class"] = f"{trap}:Adam"
            start["spec"]["optimizers"].append({"name": "own", "class": f"{trap}:Adam"})
        else:
            start["spec"]["metrics"].append({"name": "bertscore" if kind == "model" else "own"} | {kind: str(trap)})

    edit_start(folder, plant)
    assert (
        raybench.load_results(folder).trials
        and command("report", folder, f"{folder}/.", "--out", folder / "r").status == 0
    )
    assert generate(folder / MODEL, monkeypatch).status == 0
    command("replay", folder, "--repeats", 2, "--set", "strategies=random")
    with pytest.raises(BadInput, match="holds another experiment"):
        run_in_process(folder, SPEC)
    again = ["train", folder, "--trial", finished.trials[0].id]
    refused = command(*again)
    assert refused.status == 2 and "name it yourself: --set " in refused.err
    assert not trap.with_name("ran").exists()
    if kind == "evaluate":
        command(*again, *shlex.split(refused.err.partition("yourself: ")[2]))
        assert trap.with_name("ran").exists()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("file", "changes", "expected"),
    [
        ("config.json", {}, "a pickle can run code"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "must be .safetensors files"),
        ("model.safetensors.index.json", {"weight_map": {"a": "../other.safetensors"}}, "in the folder itself"),
        ("tokenizer_config.json", {"vocab_file": "../trap.py"}, "points outside"),
        ("config.json", {"attn_implementation": "someone/kernel"}, "asks for the code"),
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "trap.Adam"}}, "can't load"),
        ("tokenizer_config.json", {"trust_remote_code": True, "auto_map": {"AutoTokenizer": ["trap.Adam"] * 2}}, ""),
    ],
)
def test_a_model_runs_no_code(file, changes, expected, tiny_t5, trap, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_t5, tmp_path / "model")
    shutil.copy(trap, model)
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        (model / name).write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    if not changes:
        (model / "model.safetensors").unlink()
    if not (model / file).exists():
        (model / file).write_text("{}")
    edit_json(model / file, **changes)
    outcome = generate(model, monkeypatch)
    assert outcome.status == (2 if expected else 0) and expected in outcome.err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": {"family": "os:getcwd"}}, "is damaged"),
        ({"model": {"family": "t5", "tokenizer": {"trust_remote_code": "1"}}}, "is damaged"),
        ({"directions": 1}, "is damaged"),
        ({"format": 3}, "has format 3, and this raybench reads up to 2"),
    ],
)
def test_a_saved_models_card_is_checked(changes, expected, folder, monkeypatch):
    edit_json(folder / MODEL / "raybench.json", **changes)
    outcome = generate(folder / MODEL, monkeypatch)
    assert outcome.status == 2 and expected in outcome.err


# A changed experiment


def refusal(out, spec):
    before = files(out)
    with pytest.raises(BadInput, match="holds another experiment") as refused:
        run_in_process(out, spec)
    assert files(out) == before
    return str(refused.value)


def test_an_edit_to_any_file_that_results_depend_on_is_refused_and_a_move_is_not(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "a.tsv").write_text("en\tde\n" + "".join(f"a {n}\tb {n}\n" for n in range(200)))
    (mine / "words").write_text("a\nb\n")
    metric = shutil.copytree(Path(__file__).parent / "length_gap", tmp_path / "length_gap")

    def spec(where, **more):
        data = {
            "path": where / "a.tsv",
            "source": "en",
            "target": "de",
            "limit": dict.fromkeys(TINY["data"]["limit"], 2),
        }
        own = {"model.source_vocabulary": str(where / "words"), "metrics": [{"name": "gap", "evaluate": str(metric)}]}
        return {"data": data, "modes": "default", **own, **more}

    work = len(run_in_process(out := tmp_path / "out", spec(mine)).work)
    for file, addition, expected in [
        (mine / "a.tsv", "c\td\n", "data a-en-de"),
        (mine / "words", "c\n", "model.source_vocabulary"),
        (metric / "length_gap.py", "# changed\n", "code of metric gap"),
    ]:
        text = file.read_text()
        file.write_text(text + addition)
        assert expected in refusal(out, spec(mine))
        file.write_text(text)
    text = (mine / "a.tsv").read_text()
    (mine / "a.tsv").write_text(text.replace("b 77\n", "b 77!\n"))  # no seed has drawn it yet
    assert "text of data a-en-de" in refusal(out, spec(mine, seeds=[1, 2]))
    (mine / "a.tsv").write_text(text)
    assert len(run_in_process(out, spec(mine.rename(tmp_path / "déplacé"))).work) == work


def test_an_added_metric_keeps_every_score_and_reordered_lists_train_nothing(folder, finished):
    assert "metrics.bleu.lowercase was False" in refusal(folder, SPEC | {"metrics.bleu.lowercase": True})
    before = (folder / "journal.jsonl").read_bytes()
    lists = {"metrics": ["bleu", "chrf"], "seeds": [1, 2], "modes": ["basic", "default"]}
    results = run_in_process(folder, SPEC | lists)
    assert (folder / "journal.jsonl").read_bytes().startswith(before)
    for search in finished.searches:
        test = results.final_of(results.search(search.cell)).test
        assert "chrf" in test and test.items() >= finished.final_of(search).test.items()
    reordered = run_in_process(folder, SPEC | {key: values[::-1] for key, values in lists.items()})
    assert len(reordered.work) == len(results.work) and all(reordered.search(s.cell) == s for s in results.searches)


def test_the_report_names_every_device_and_version(folder, finished):
    assert "more than one" not in summary(finished)
    journal.append(
        folder / "journal.jsonl",
        finished.start.model_copy(update={"versions": finished.start.versions | {"transformers": "9.1"}}),
        Setup(device="Card A, bf16", versions={"torch": "1.2.3"}),
        Setup(device="Card B, fp32", versions={}),
    )
    shown = command("report", folder).out
    for text in (shown, (folder / "report/summary.md").read_text(), (folder / "report/index.html").read_text()):
        assert all(f"more than one {what}:" in text for what in ("device", "torch version", "transformers version"))
        assert all(value in text for value in ("Card A, bf16", "Card B, fp32", "1.2.3", "9.1"))


# Secrets


@given(st.text("aZ09/@:?#%+= é", max_size=12), st.sampled_from(["https", "s3", "postgresql+psycopg2"]))
def test_no_password_survives_whatever_it_holds(rest, scheme):
    password = f"hunter2{rest}hunter3"
    uri = f"{scheme}://me:{password}@host:5000/path?region=eu&token=swordfish"
    assert without_secrets(uri) == f"{scheme}://host:5000/path?region=eu"
    shown = redact(f"at {uri}: the password '{password}' is wrong (url: /path?token=swordfish/api)", uri)
    assert "hunter" not in shown and "swordfish" not in shown and "host:5000" in shown


@pytest.mark.parametrize("password", ["2024/hunter2", "77?hunter2"])
def test_a_password_is_not_taken_for_a_port(password):
    assert without_secrets(f"postgresql://me:{password}@host:5432/db") == "postgresql://host:5432/db"


@pytest.mark.parametrize("uri", ["sqlite:////a@b/c.db", "http://host:5000/a@b", "abfss://box@site.example/a", "gs://b"])
def test_a_uri_without_secrets_is_left_alone(uri):
    assert redact(f"See {uri}.") == f"See {uri}."


def test_secrets_reach_no_file_or_message_and_the_run_still_resumes(folder):
    uris = {"tracking.uri": "https://me:hunter2@host/x", "resources.storage": "s3://key:hunter2@b/a?token=hunter2"}
    for _ in range(2):
        run_in_process(folder, SPEC | uris | {"seeds": [1, 2]})
    assert command("report", folder).status == 0
    assert not [path for path, content in files(folder).items() if b"hunter2" in content]
    assert loading.load(folder / "spec.yaml").tracking.uri == "https://host/x"
    for mistake in (
        "tracking.uri=me:hunter2@host",
        "tracking=http://me:hunter2@host",
        "tracking.uri=[s3://a:hunter2@b]",
    ):
        outcome = command("run", "quickstart", "--out", folder / "new", "--set", mistake)
        assert outcome.status == 2 and "hunter2" not in outcome.err
