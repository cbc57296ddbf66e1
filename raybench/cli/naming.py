"""What a command line's word for a corpus means."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from raybench.corpora import named
from raybench.errors import BadInput, unknown
from raybench.spec import loading


def is_a_spec(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) or word in loading.PRESETS


def data_section(arguments: Namespace) -> dict[str, Any]:
    """From a path, a corpus's name, a spec or `hub:owner/name`, and from --source and --target."""
    word = arguments.corpus
    path = Path(word).expanduser()
    if is_a_spec(word):
        section = loading.load(word).data[0].model_dump(exclude_defaults=True)
    elif word.startswith("hub:"):
        section = {"hub": word.removeprefix("hub:")}
    elif not (path.exists() or path.suffix) and named.look_up(word):
        section = {"name": word}
    elif path.exists() or (path.name and any(file.name.startswith(path.name) for file in path.parent.glob("*"))):
        section = {"path": word}
    elif path.suffix or len(path.parts) > 1:
        raise BadInput(f"there is no file or folder {word}. For a dataset on the hub, write hub:{word}.")
    else:
        raise BadInput(f"there is no file or folder {word}, and it is an {unknown('corpus', word, named.CORPORA)}")
    return section | sides(arguments)


def sides(arguments: Namespace) -> dict[str, Any]:
    return {side: value for side in ("source", "target") if (value := getattr(arguments, side))}
