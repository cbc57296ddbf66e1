"""Which weights files are read, for models and BERTScore, from a hub on loopback, offline and on a worker."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import bert_score
import pytest
import safetensors.torch
import torch
import transformers
from helpers import TINY, command, save_tiny_model
from huggingface_hub import constants

from raybench import pretrained
from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadInput
from raybench.metrics import bertscore, registry
from raybench.metrics.texts import Texts
from raybench.models.registry import create
from raybench.spec import loading
from raybench.spec.changes import conflicts
from raybench.spec.metric import Metric
from raybench.storage import inputs

COMMIT = "1" * 40
OLD_COMMIT = "2" * 40
TEXTS = Texts(["the dog sleeps"], [["the cat sleeps"]], "en")


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `repositories`, each a folder, and records its `requests`. `name@v1` is an older revision."""

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        path = urlsplit(self.path).path
        status, body = 404, b""
        is_old = "/v1" in path or OLD_COMMIT in path
        commit = OLD_COMMIT if is_old else COMMIT
        for name, folder in self.server.repositories.items():
            name = name.removesuffix("@v1") if is_old else name
            file = folder / path.rpartition("/")[2]
            if path.startswith(f"/{name}/resolve/") and file.is_file():
                status, body = 200, file.read_bytes()
            elif path in (f"/api/models/{name}", f"/api/models/{name}/revision/main"):
                status, body = 200, json.dumps({"id": name, "sha": commit}).encode()
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repositories, server.requests = {}, []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers the address
    yield server
    server.shutdown()
    server.server_close()
    pretrained.use_copies({})
    bertscore._scorer.cache_clear()


@pytest.fixture(scope="module")
def tiny_bert(tiny_t5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_t5, model_max_length=32)
    tokenizer.add_special_tokens({"cls_token": "<s>", "sep_token": "</s>"})
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 2}
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    return folder


def with_bin_weights(model, folder, shards=1):
    """Copies a model, and saves its weights as older releases of transformers did."""
    shutil.copytree(model, folder)
    weights = safetensors.torch.load_file(model / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        return folder
    files = {name: f"pytorch_model-{number % shards}.bin" for number, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def planned(overrides):
    plan = make_plan(prepare(loading.load(TINY, {"modes": "default"} | overrides)))
    return plan.searches[0].recipe, next(iter(plan.datasets.values()))


def on_a_worker(recipe, monkeypatch, tmp_path):
    """Returns the recipe as a node has it that can't reach the hub, and has only what the driver sends."""
    parcels = inputs.input_files([recipe])
    files = inputs.served_paths(parcels.values())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    bertscore._scorer.cache_clear()
    driver = SimpleNamespace(fetch=lambda name, path: shutil.copy(files[name], path))
    return inputs.FetchedInputs({}, parcels, driver).localized(recipe)


def weights_downloaded(hub):
    assert not [one for one in hub.requests if any(word in one for word in ("POST", "discussions", "commits"))]
    assert "Thread-auto_conversion" not in [thread.name for thread in threading.enumerate()]
    got = [one.rpartition("/")[2] for one in hub.requests if one.startswith("GET")]
    return sorted(name for name in got if name.endswith((".bin", ".safetensors")))


@pytest.mark.parametrize("shards", [1, 2])
def test_a_hub_model_with_only_bin_weights_loads_offline_and_on_a_worker(shards, hub, tiny_t5, tmp_path, monkeypatch):
    hub.repositories["owner/old"] = folder = with_bin_weights(tiny_t5, tmp_path / "old", shards)
    recipe, dataset = planned({"model": {"family": "t5", "pretrained": "owner/old"}})
    expected = create(recipe.model.model_copy(update={"pretrained": str(tiny_t5)}), dataset).fingerprint()
    assert recipe.weights == {"owner/old": expected}
    assert weights_downloaded(hub) == sorted(file.name for file in folder.glob("*.bin"))

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert create(recipe.model, dataset).fingerprint() == expected
    assert create(on_a_worker(recipe, monkeypatch, tmp_path).model, dataset).fingerprint() == expected
    assert not hub.requests


@pytest.mark.parametrize("revision", ["v1", OLD_COMMIT])
def test_a_revision_pins_the_weights_the_config_and_the_tokenizer(revision, hub, tiny_t5, tmp_path, monkeypatch):
    hub.repositories["owner/moving"] = latest = save_tiny_model(tmp_path / "latest", "bart")
    hub.repositories["owner/moving@v1"] = tiny_t5
    unpinned, _ = planned({"model": {"pretrained": "owner/moving"}})
    recipe, dataset = planned({"model": {"pretrained": "owner/moving", "revision": revision}})
    assert unpinned.training == planned({"model": {"pretrained": str(latest)}})[0].training
    local, _ = planned({"model": {"pretrained": str(tiny_t5)}})
    assert recipe.training == local.training != unpinned.training
    assert inputs.settings_fingerprints(recipe.model.weights_name) == inputs.settings_fingerprints(str(tiny_t5))

    def identity(config):
        model = create(config, dataset)
        return model.fingerprint(), model.encode_sources(["The dog"])

    assert identity(recipe.model) == identity(local.model)
    copied = on_a_worker(recipe, monkeypatch, tmp_path)
    assert identity(copied.model) == identity(local.model) and copied.training == recipe.training


@pytest.mark.parametrize(("revision", "message"), [("v1", "is a folder"), (1.10, "Put it in quotes")])
def test_a_revision_of_a_folder_or_one_that_is_a_number_is_refused(revision, message, tiny_t5):
    with pytest.raises(BadInput, match=f"model.revision: .*{message}"):
        loading.load({"model": {"pretrained": str(tiny_t5), "revision": revision}})


def test_a_revision_that_the_hub_lacks_is_named(hub):
    with pytest.raises(BadInput, match="can't get revision v1 of owner/model"):
        planned({"model": {"pretrained": "owner/model", "revision": "v1"}})


def test_seq2seq_and_t5_are_one_family(tiny_t5):
    section = {"pretrained": str(tiny_t5), "dropout": 0}
    old, new = (loading.load({"model": section | {"family": name}}) for name in ("t5", "seq2seq"))
    assert not list(conflicts(old, new))
    assert loading.load(old, {"model.family": "seq2seq"}) == new
    assert planned({"model": section | {"family": "seq2seq"}})[0].final == planned({"model": section})[0].final


def test_safetensors_are_preferred_and_the_pickle_is_neither_downloaded_nor_shipped(hub, tiny_t5, tmp_path):
    hub.repositories["owner/both"] = folder = shutil.copytree(tiny_t5, tmp_path / "both")
    (folder / "pytorch_model.bin").write_text("never read")
    pretrained.load_network(transformers.AutoModelForSeq2SeqLM, "owner/both")
    assert weights_downloaded(hub) == ["model.safetensors"]
    recipe, _ = planned({"model": {"family": "t5", "pretrained": str(folder)}})
    shipped = {Path(name).name for name in inputs.served_paths(inputs.input_files([recipe]).values())}
    assert "model.safetensors" in shipped and "pytorch_model.bin" not in shipped


def test_a_hub_models_settings_are_checked_as_a_folders_are(hub, tiny_t5, tmp_path):
    hub.repositories["owner/odd"] = folder = shutil.copytree(tiny_t5, tmp_path / "odd")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "owner/kernel"}))
    with pytest.raises(pretrained.UnusableModel, match="owner/odd asks for the code 'owner/kernel'"):
        pretrained.load_network(transformers.AutoModelForSeq2SeqLM, "owner/odd")
    assert not weights_downloaded(hub)


@pytest.mark.parametrize("kept", [0, 20, 3000])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_weights_that_were_cut_short_get_one_message(file, kept, tiny_t5, tmp_path):
    folder = (with_bin_weights if file.endswith(".bin") else shutil.copytree)(tiny_t5, tmp_path / "model")
    (folder / file).write_bytes((folder / file).read_bytes()[:kept])
    with pytest.raises(pretrained.UnusableModel, match=r"damaged.*download it again"):
        pretrained.load_network(transformers.AutoModelForSeq2SeqLM, str(folder))


@pytest.mark.parametrize("stated", [True, False])
def test_bertscores_model_goes_to_a_worker_under_its_own_name(stated, hub, tiny_bert, tmp_path, monkeypatch):
    name = "owner/encoder" if stated else "bert-base-multilingual-cased"  # the default for German
    hub.repositories[name] = with_bin_weights(tiny_bert, tmp_path / "encoder")
    recipe, _ = planned({"metrics": [{"name": "bertscore", "layer": 1} | ({"model": name} if stated else {})]})
    texts = TEXTS._replace(language="de")
    at_home = registry.score(recipe.metrics[-1], texts)
    assert weights_downloaded(hub) == ["pytorch_model.bin"] and f"model:{name}|" in at_home.signature
    theirs = bert_score.score(texts.outputs, texts.references, model_type=str(tiny_bert), num_layers=1)[2].item()
    assert at_home.value == pytest.approx(theirs, abs=1e-6) and theirs < 0.999

    assert registry.score(on_a_worker(recipe, monkeypatch, tmp_path).metrics[-1], texts)[:2] == at_home[:2]


def test_every_default_of_bertscore_can_be_shipped():
    languages = bert_score.utils.lang2model
    defaults = {languages[code] for code in [*languages, "de"] if len(code) == 2}
    assert defaults == set(inputs.BERTSCORE_DEFAULTS)


def test_bertscore_goes_by_the_models_kind_and_not_by_its_folders_name(tiny_bert, tmp_path):
    folders = [tiny_bert, shutil.copytree(tiny_bert, tmp_path / "beside-t5")]
    first, second = (registry.score(Metric(name="bertscore", model=str(one), layer=2), TEXTS).value for one in folders)
    assert first == second


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["pickle", "own class"])
def test_bertscores_model_runs_no_code(kind, tiny_bert, tmp_path, monkeypatch):
    folder = with_bin_weights(tiny_bert, tmp_path / "encoder")
    if kind == "pickle":
        torch.save({"weight": Touch(tmp_path / "ran")}, folder / "pytorch_model.bin")
    else:
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
        (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    text = tmp_path / "text.en"
    text.write_text("the dog sleeps\n")
    options = "--set", f"metrics.bertscore.model={folder}", "--set", "metrics.bertscore.layer=1"
    outcome = command("score", "--hyp", text, "--ref", text, "--metrics", "bertscore", *options)
    assert outcome.status == 2 and ("more than tensors" if kind == "pickle" else "custom code") in outcome.err
    assert not (tmp_path / "ran").exists()
