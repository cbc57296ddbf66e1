"""Named corpora and hub datasets, against a server on loopback."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from corpus_files import sizes, write_files
from helpers import command
from test_formats import tarred

from raybench import cache
from raybench.corpora.downloads import Download
from raybench.corpora.named import CORPORA
from raybench.corpora.reading import read_corpus
from raybench.errors import BadInput
from raybench.spec.data import Data

ARCHIVES = {
    f"/{name}.tgz": tarred(
        {f"{name}.{side}": "".join(f"{side} {name} {n}\n" for n in range(count)) for side in ("en", "vi")}
    )
    for name, count in (("train", 5), ("tst2012", 3), ("tst2013", 2))
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves IWSLT'15's three archives, in miniature."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if server.fault == "404":
                self.send_error(404)
                return
            body = ARCHIVES[self.path]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"cut": body[:-9], "changed": body[::-1]}.get(server.fault, body))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.fault, server.url = [], None, f"http://127.0.0.1:{server.server_port}"
        downloads = [Download(server.url + path, hashlib.sha256(body).hexdigest()) for path, body in ARCHIVES.items()]
        monkeypatch.setitem(CORPORA, "iwslt15", replace(CORPORA["iwslt15"], origins={"vi": downloads}))
        monkeypatch.setenv("RAYBENCH_CACHE", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_named_corpus_is_downloaded_once_and_goes_either_way(server):
    there, back = read_corpus(Data(name="iwslt15")), read_corpus(Data(name="iwslt15-back", source="vi"))
    assert sizes(there) == sizes(back) == [5, 3, 2]
    assert there.splits["test"][0][:2] == back.splits["test"][0][1::-1] == ("en tst2013 0", "vi tst2013 0")
    assert server.asked == list(ARCHIVES)
    with pytest.raises(BadInput, match="iwslt15 has English with vi, not en with fr"):
        read_corpus(Data(name="iwslt15", target="fr"))


@pytest.mark.parametrize(("fault", "cause"), [("cut", "IncompleteRead"), ("changed", "SHA256"), ("404", "Not Found")])
def test_a_failed_download_keeps_nothing_and_says_what_to_do(server, fault, cause, tmp_path):
    server.fault = fault
    outcome = command("data", "iwslt15", "--dump")
    assert (outcome.status, outcome.out) == (2, "")
    assert all(part in outcome.err for part in (cause, *(server.url + path for path in ARCHIVES), "data.path"))
    assert not list(cache.root().rglob("*.tgz"))
    by_hand = write_files(tmp_path / "by-hand", {path[1:]: body for path, body in ARCHIVES.items()})
    assert sizes(read_corpus(Data(name="iwslt15", path=by_hand))) == [5, 3, 2]
    server.fault = None
    assert sizes(read_corpus(Data(name="iwslt15"))) == [5, 3, 2]


def test_a_dataset_repository_is_loaded_by_datasets_which_runs_none_of_its_code(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    files = {"data/train.csv": "de,en\n" + "Hund,dog\n" * 3, "data/test.csv": "de,en\nnull,zero\n"}
    repository = write_files(tmp_path / "pets", files)
    corpus = read_corpus(Data(hub=str(repository), source="en", target="de"))
    assert (sizes(corpus), corpus.splits["test"][0][:2]) == ([3, 0, 1], ("zero", "null"))
    write_files(repository, {"pets.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    with pytest.raises(BadInput, match=r"can't load the dataset.*data.path"):
        read_corpus(Data(hub=str(repository), source="en", target="de"))
    assert not (tmp_path / "ran").exists()


def test_the_checksums_are_those_of_the_real_files(corpora):
    for name, folder in {"samsum": "samsum", "multi30k": "multi30k/raw", "multi30k-tokenized": "multi30k/tok"}.items():
        [downloads] = CORPORA[name].origins.values()
        for download in downloads:
            assert hashlib.sha256((corpora / folder / download.name).read_bytes()).hexdigest() == download.sha256
