"""Small corpora for the tests, and ways to write and read them."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from raybench.corpora.dataset import Pair
from raybench.corpora.reading import read_corpus
from raybench.spec.data import Data

PAIRS = [Pair(f"The cat number {n} „sits“.", f"Die Katze Nummer {n} ist müde.") for n in range(40)]


def read(path, **keys):
    return read_corpus(Data(path=path, **{"source": "en", "target": "de"} | keys))


def pairs_in(path, **keys):
    """Those of a corpus without splits."""
    [pairs] = read(path, **keys).splits.values()
    return list(pairs)


def sizes(corpus_or_dataset):
    return [len(corpus_or_dataset.splits.get(split, ())) for split in ("train", "validation", "test")]


def write_aligned(folder, name, pairs=PAIRS, sides=("en", "de"), encoding="utf-8", newline="\n"):
    """`name` may have {} where the side goes."""
    for index, side in enumerate(sides):
        path = folder / (name.format(side) if "{}" in name else f"{name}.{side}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes("".join(pair[index] + newline for pair in pairs).encode(encoding))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def served_once(path, monkeypatch):
    """Returns a URL on loopback from which the file can be downloaded once."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(path.read_bytes())

        def log_message(self, *arguments):
            pass

    def serve():
        with server:
            server.handle_request()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=serve, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/{path.name}"
