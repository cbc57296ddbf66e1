"""`raybench init` writes an annotated spec for a corpus."""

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
from raybench.corpora.dataset import Split
from raybench.engine import spec_checks
from raybench.errors import BadInput
from raybench.metrics.registry import USUAL
from raybench.models import families
from raybench.spec import loading, overrides, yaml
from raybench.spec.data import SYNTHETIC
from raybench.spec.experiment import ExperimentSpec

# A new spec limits its held-out pairs and its steps to these, so that a first run is short.
HELD_OUT: dict[Split, int] = {"validation": 200, "test": 1000}
MOST_STEPS = 900

_TEMPLATE = Template("""\
# Every key is described in raybench's docs/keys.md. `raybench list` gives every name.
name: $name

# $counts
data:
$data

# $model_note
model: $model

optimizers: [adamw, adafactor, sgdm]
modes: [default, basic]      # default tunes nothing, and basic the learning rate. Add full to tune everything
strategies: [auto]           # how a search spends its budget. List several to compare them
seeds: auto                  # tunes once, then races the winners on fresh seeds until the answer is decided

train:
  steps: $steps # $epochs
  batch_size: $batch_size
  evals: 9                   # evaluations in a training. A search may stop a trial at one
search:
  budget: 5                  # full trainings for each search
  max_seeds: 20              # the race ends here, decided or not
  objective: loss            # on validation. It may be any metric
metrics: $metrics

resources: {device: auto, slots: auto, disk: 20GB}   # trials side by side, and the cap on checkpoints
""")


def command(arguments: Namespace) -> None:
    arguments.corpus = arguments.corpus or SYNTHETIC
    changes = overrides.parse(arguments.set)
    for key in changes:
        if key.split(".")[0] not in ("data", "model"):
            raise BadInput(
                f"--set {key}: init takes keys of data and model. Edit the others in the spec that it writes."
            )
    source = {"data": naming.data_section(arguments), "model": {"family": families.DEFAULT_PRETRAINED}}
    with loading.opened(source, changes) as spec:
        [corpus] = spec_checks.read_corpora(spec)
        sizes = {split: len(pairs) for split, pairs in corpus.draw(spec.search_seeds[0]).splits.items()}
    path = arguments.out or Path(f"{corpus.name}.yaml")
    content = _annotated(spec, corpus, sizes, path.absolute().parent)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise BadInput(f"can't write {path}: {error.strerror}. Give another --out.") from None
    shown = shlex.quote(str(path))
    print(f"Wrote {shown}. Next:")
    next_steps = {f"data {shown}": "what is read", f"run {shown} --dry-run": "what it costs", f"run {shown}": "run it"}
    for step, purpose in next_steps.items():
        print(f"  raybench {step:<{len(shown) + 16}} # {purpose}")


def _annotated(spec: ExperimentSpec, corpus: Corpus, sizes: dict[Split, int], folder: Path) -> str:
    """Returns the spec's text. `sizes` has each split's number of pairs, and `folder` is where the spec will lie."""
    if not spec.model.weights_name:
        batch_size = 64
        epochs = 10
        most_steps = 3 * MOST_STEPS
        model_note = "Trained from scratch. To fine-tune instead: {family: t5}"
    else:
        batch_size = 16
        epochs = 3
        most_steps = MOST_STEPS
        model_note = "Any Hugging Face seq2seq model, by name or folder. To train from scratch instead: {family: lstm}"
    steps_per_epoch = math.ceil(sizes["train"] / batch_size)
    steps = min(most_steps, epochs * steps_per_epoch)
    steps = max(9, steps // 9 * 9)  # a multiple of the template's train.evals
    model_keys = {"family", *spec.model.main_keys, *spec.model.model_fields_set}
    return _TEMPLATE.substitute(
        name=_flow(corpus.name),
        counts=", ".join(f"{count:,} {split}" for split, count in sizes.items()) + " pairs. Paths start at this file.",
        data=_data_section(spec, corpus, sizes, folder),
        model=_flow(spec.model.model_dump(mode="json", include=model_keys)),
        model_note=model_note,
        steps=f"{steps:<19}",
        epochs=f"{steps / steps_per_epoch:.2g} epochs",
        batch_size=batch_size,
        metrics=_flow(USUAL[str(corpus.data.task)]),
    )


def _data_section(spec: ExperimentSpec, corpus: Corpus, sizes: dict[Split, int], folder: Path) -> str:
    data = corpus.data.model_dump(mode="json", exclude_defaults=True)
    if spec.data[0].name is None:
        del data["name"]
    if corpus.data.path:
        data["path"] = os.path.relpath(corpus.data.path, folder)
    limit = {split: most // len(corpus.directions) for split, most in HELD_OUT.items() if sizes[split] > most}
    limit |= data.pop("limit", {})
    lines = [f"  {key}: {_flow(value)}" for key, value in data.items()]
    if limit:
        lines.append(f"  limit: {_flow(limit)}   # random subsets. Every trial is scored on the same validation pairs")
    return "\n".join(lines)


def _flow(value: Any) -> str:
    """Returns a value as YAML on one line. A string is quoted unless it would be read back unchanged."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    bare = isinstance(value, str) and re.fullmatch(r"[\w./][\w./+-]*", value) and yaml.parse_value(value) == value
    return value if bare else json.dumps(value, ensure_ascii=False)
