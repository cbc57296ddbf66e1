"""Interprets the command line's corpus argument: a path, a corpus's name, a spec or a hub dataset."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from raybench.corpora import named
from raybench.errors import BadInput, unknown
from raybench.spec import loading


def is_a_spec(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) or word in loading.PRESETS


def data_section(arguments: Namespace) -> dict[str, Any]:
    """Returns the spec's `data` section for the corpus argument, with --source and --target applied."""
    return section_for(arguments.corpus) | sides(arguments)


def section_for(word: str) -> dict[str, Any]:
    """Returns the spec's `data` section for a path, a corpus's name, a spec or `hub:OWNER/NAME`."""
    path = Path(word).expanduser()
    if is_a_spec(word):
        section = loading.load(word).data[0].model_dump(exclude_defaults=True)
    elif word.startswith("hub:"):
        section = {"hub": word.removeprefix("hub:")}
    elif not (path.exists() or path.suffix) and named.look_up(word):
        section = {"name": word}
    elif path.exists() or _is_a_prefix(path):
        section = {"path": word}
    elif path.suffix or len(path.parts) > 1:
        raise BadInput(f"there is no file or folder {word}. For a dataset on the hub, write hub:{word}.")
    else:
        raise BadInput(f"there is no file or folder {word}, and it is an {unknown('corpus', word, named.CORPORA)}")
    return section


def sides(arguments: Namespace) -> dict[str, Any]:
    """Returns those of --source and --target that were given."""
    given = {"source": arguments.source, "target": arguments.target}
    return {side: value for side, value in given.items() if value}


def _is_a_prefix(path: Path) -> bool:
    """Tells whether some file's name starts with the path's, as `train.en` does with `train`."""
    return bool(path.name) and any(file.name.startswith(path.name) for file in path.parent.glob("*"))
