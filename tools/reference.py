"""Writes docs/keys.md and docs/commands.md from the code. `make docs` runs it.

A key's description is the string below its field. The sentences around the tables are in templates/.
"""

import argparse
import ast
import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jinja2
from pydantic import BaseModel, TypeAdapter

from raybench.cli.arguments import parser
from raybench.cli.commands.list import descriptions
from raybench.corpora.named import CORPORA
from raybench.metrics.registry import METRICS, USUAL
from raybench.models import families, own
from raybench.models.config import Lora
from raybench.optimizers.registry import OPTIMIZERS
from raybench.spec import experiment, limits
from raybench.spec.data import Data, Limit, SplitFiles
from raybench.spec.model import Generate
from raybench.spec.model_list import MOST_MODELS
from raybench.spec.report import ReportConfig
from raybench.spec.resources import Resources
from raybench.spec.train import TrainConfig

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
PAGES = ("keys.md", "commands.md")

SECTIONS: dict[str, type[BaseModel]] = {
    "data": Data,
    "optimizers": experiment.Optimizer,
    "strategies": experiment.StrategyEntry,
    "train": TrainConfig,
    "search": experiment.SearchConfig,
    "generate": Generate,
    "report": ReportConfig,
    "resources": Resources,
    "tracking": experiment.TrackingConfig,
}
# The keys of these sections are listed among their parent's.
NESTED: tuple[type[BaseModel], ...] = (SplitFiles, Limit, Lora, experiment.Sweep)


class Key(NamedTuple):
    name: str
    default: str
    meaning: str


@functools.cache
def _attribute_docstrings(cls: type) -> dict[str, str]:
    """Returns the string below each field that this class itself declares, on one line."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for statement, following in pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


def _description(section: type[BaseModel], name: str) -> str:
    """Returns a field's description, which may be inherited, or "" if it has none."""
    for cls in section.__mro__:
        if name in inspect.get_annotations(cls) and name in _attribute_docstrings(cls):
            return _attribute_docstrings(cls)[name]
    return ""


def _written(value: Any) -> str:
    """Returns a value as a spec would have it, or "" for no value."""
    if value in (None, "", {}):
        return ""
    if isinstance(value, list):
        return ", ".join(map(_written, value))
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{value}`" if isinstance(value, str) else f"{value:g}"


def _default(section: type[BaseModel], name: str) -> str:
    field = section.model_fields[name]
    if field.is_required():
        return ""
    # Dumping it by its own type turns 600 seconds into `10min`.
    default = field.get_default(call_default_factory=True)
    return _written(TypeAdapter(field.rebuild_annotation()).dump_python(default, mode="json"))


def keys_of(section: type[BaseModel], prefix: str = "") -> Iterator[Key]:
    """Yields a section's keys, with those of its nested sections. Raises ValueError for one without a description."""
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        meaning, _, stated_default = _description(section, name).partition(" Default: ")
        nested = [kind for kind in (field.annotation, *get_args(field.annotation)) if kind in NESTED]
        if meaning:
            yield Key(f"`{key}`", stated_default.removesuffix(".") or _default(section, name), meaning)
        elif not nested and key not in SECTIONS:
            raise ValueError(f"the key {key} has no description. Put a string below {section.__name__}.{name}")
        if nested and key != "optimizers.sweep":  # that has the keys of search.sweep
            yield from keys_of(nested[0], f"{key}.")


def model_keys() -> dict[str, list[Key]]:
    """Returns the keys of `model`, grouped under the names of the families that have them."""
    configs = {name: families.config_class(name) for name in families.names()}
    named: dict[str, type[BaseModel]] = {
        f"`{name}`": config for name, config in configs.items() if not config.same_family_as
    }
    named["a model of your own"] = own.OwnConfig
    holders: dict[Key, list[str]] = {}
    for name, config in named.items():
        for key in keys_of(config, "model."):
            holders.setdefault(key, []).append(name)
    groups: dict[str, list[Key]] = {}
    for key, names in sorted(holders.items(), key=lambda item: -len(item[1])):
        groups.setdefault("every model" if len(names) == len(named) else " and ".join(names), []).append(key)
    return groups


def optimizers() -> Iterator[list[str]]:
    for name, info in OPTIMIZERS.items():
        others = [key for key in info.space if key != "lr"]
        yield [f"`{name}`", info.about, _written(info.defaults["lr"]), str(info.space["lr"]), _written(others)]


def metrics() -> Iterator[list[str]]:
    for name, info in METRICS.items():
        options = [key if value is None else f"{key}: {str(value).lower()}" for key, value in info.defaults.items()]
        yield [f"`{name}`", info.about, _written(options)]


def corpora() -> Iterator[list[str]]:
    for name, corpus in CORPORA.items():
        yield [f"`{name}`", corpus.about, " → ".join(corpus.sides)]


def listed(registry: str) -> list[list[str]]:
    return [[f"`{name}`", about] for name, about in descriptions()[registry].items()]


def limited_keys() -> list[list[str]]:
    """Returns a row for each limit, with the keys that have it."""
    by_limit: dict[int, list[str]] = {}
    for key, most in (limits.MOST | {"model": MOST_MODELS}).items():
        by_limit.setdefault(most, []).append(key)
    return [[_written(keys), f"{most:,}"] for most, keys in sorted(by_limit.items())]


def commands() -> dict[str, argparse.ArgumentParser]:
    [subparsers] = [action for action in parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return dict(subparsers.choices)


def synopsis(command: argparse.ArgumentParser) -> str:
    """Returns a command with its positional arguments, its required options and any --set."""
    words = [command.prog]
    for action in command._actions:
        if not action.option_strings:
            words.append({"?": "[{}]", "+": "{} ..."}.get(str(action.nargs), "{}").format(action.metavar))
        elif action.required:
            words.append(f"{action.option_strings[0]} {action.metavar}")
    takes_set = any("--set" in action.option_strings for action in command._actions)
    return " ".join([*words, "[--set KEY=VALUE]"] if takes_set else words)


def arguments(command: argparse.ArgumentParser) -> list[list[str]]:
    rows = []
    for action in command._actions:
        if not {"--help", "--set"} & set(action.option_strings):  # the top of the page describes these
            written = " ".join([*action.option_strings, str(action.metavar or "")]).strip()
            meaning = str(action.help)
            # A bar within a cell's code is escaped differently by different renderers, so there is none.
            rows.append([f"`{written}`".replace("|", "` or `"), meaning[0].upper() + meaning[1:]])
    return rows


def table(rows: Iterable[Sequence[str]], *header: str) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def render(page: str) -> str:
    """Returns the text of one of PAGES."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"table": table, "written": _written, "arguments": arguments, "synopsis": synopsis}
    keys = {name: list(keys_of(section, f"{name}.")) for name, section in SECTIONS.items()}
    return environment.get_template(f"{page}.jinja").render(
        top_keys=keys_of(experiment.ExperimentSpec),
        keys=keys,
        model_keys=model_keys(),
        optimizers=optimizers(),
        metrics=metrics(),
        usual_metrics=USUAL,
        corpora=corpora(),
        listed=listed,
        limits=limits,
        limited_keys=limited_keys(),
        commands=commands(),
    )


if __name__ == "__main__":
    for page_name in PAGES:
        (DOCS / page_name).write_text(render(page_name), encoding="utf-8")
