"""`raybench init`."""

import json
import math
import os
import re
import shlex
from argparse import Namespace
from pathlib import Path
from string import Template
from typing import Any

from raybench.cli import naming
from raybench.corpora.corpus import Corpus
from raybench.engine import spec_checks
from raybench.errors import BadInput
from raybench.metrics.registry import USUAL
from raybench.models import families
from raybench.spec import loading, overrides, yaml
from raybench.spec.data import SYNTHETIC
from raybench.spec.experiment import ExperimentSpec

HELD_OUT = {"validation": 200, "test": 1000}
MOST_STEPS = 900

_TEMPLATE = Template("""\
# Every key is described in raybench's docs/spec.md. `raybench list` gives every name.
name: $name

# $counts
data:
$data

# $model_note
model: $model

optimizers: [adamw, adafactor, sgdm]
modes: [default, basic]      # default tunes nothing, and basic the learning rate. Add full to tune everything
strategies: [asha]           # how a search spends its budget. List several to compare them
seeds: [1, 10, 100]          # with fewer than three, no difference can be told from chance

train:
  steps: $steps # $epochs
  batch_size: $batch_size
  evals: 9                   # evaluations in a training. A search may stop a trial at one
search:
  budget: 5                  # full trainings for each search
  objective: loss            # on validation. It may be any metric
metrics: $metrics

resources: {device: auto, slots: auto, disk: 20GB}   # trials side by side, and the cap on checkpoints
""")


def command(arguments: Namespace) -> None:
    arguments.corpus = arguments.corpus or SYNTHETIC
    changes = overrides.parse(arguments.set)
    if other := next((key for key in changes if key.split(".")[0] not in ("data", "model")), None):
        raise BadInput(f"--set {other}: init takes keys of data and model. Edit the others in the file that it writes.")
    source = {"data": naming.data_section(arguments), "model": {"family": families.DEFAULT_PRETRAINED}}
    with loading.opened(source, changes) as spec:
        [corpus] = spec_checks.read_corpora(spec)
        sizes = {split: len(pairs) for split, pairs in corpus.draw(spec.seeds[0]).splits.items()}
    path = arguments.out or Path(f"{corpus.name}.yaml")
    content = _annotated(spec, corpus, sizes, path.absolute().parent)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise BadInput(f"can't write {path}: {error.strerror}. Give another --out.") from None
    shown = shlex.quote(str(path))
    print(f"Wrote {shown}. Next:")
    for command, purpose in {
        "data {}": "what is read",
        "run {} --dry-run": "what it costs",
        "run {}": "run it",
    }.items():
        print(f"  raybench {command.format(shown):<{len(shown) + 16}} # {purpose}")


def _annotated(spec: ExperimentSpec, corpus: Corpus, sizes: dict[Any, int], folder: Path) -> str:
    data = corpus.data.model_dump(
        mode="json", exclude_defaults=True, exclude={"name"} if spec.data[0].name is None else None
    )
    if corpus.data.path:
        data["path"] = os.path.relpath(corpus.data.path, folder)
    directions = len(corpus.directions)
    limit = {split: most // directions for split, most in HELD_OUT.items() if sizes[split] > most} | data.pop(
        "limit", {}
    )
    lines = [f"  {key}: {_flow(value)}" for key, value in data.items()]
    lines += [f"  limit: {_flow(limit)}   # drawn by the seed. Every trial is scored on validation"] if limit else []

    from_scratch = not spec.model.weights_name
    batch_size = 64 if from_scratch else 16
    epoch = math.ceil(sizes["train"] / batch_size)
    steps = max(9, min(MOST_STEPS * (3 if from_scratch else 1), epoch * (10 if from_scratch else 3)) // 9 * 9)
    keys = ("family", *spec.model.main_keys, *spec.model.model_fields_set)
    return _TEMPLATE.substitute(
        name=_flow(corpus.name),
        counts=", ".join(f"{count:,} {split}" for split, count in sizes.items()) + " pairs. Paths start at this file.",
        data="\n".join(lines),
        model=_flow(spec.model.model_dump(mode="json", include=set(keys))),
        model_note="Trained from scratch. To fine-tune instead: {family: t5}"
        if from_scratch
        else "Any Hugging Face seq2seq model, by name or folder. To train from scratch instead: {family: lstm}",
        steps=f"{steps:<19}",
        epochs=f"{steps / epoch:.2g} epochs",
        batch_size=batch_size,
        metrics=_flow(USUAL[str(corpus.data.task)]),
    )


def _flow(value: Any) -> str:
    """YAML on one line. Text is quoted unless it would be read back as it is."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    bare = isinstance(value, str) and re.fullmatch(r"[\w./][\w./+-]*", value) and yaml.parse_value(value) == value
    return value if bare else json.dumps(value, ensure_ascii=False)
