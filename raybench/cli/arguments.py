"""Defines every command's arguments. Nothing heavy is imported, so that --help answers at once."""

import argparse
import re
import sys
from pathlib import Path
from typing import NoReturn

from raybench import __version__
from raybench.spec.huggingface_keys import in_our_terms

_MODEL_HELP = "a folder in a run's models/ or from `train --out`, or a Hugging Face model's name or folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Answers a flag of Hugging Face's scripts, such as --learning_rate, with our key."""
        flags = re.findall(r" --([\w-]+)", message) if message.startswith("unrecognized") else []
        for advice in filter(None, (in_our_terms(flag.replace("-", "_"), in_section=True) for flag in flags)):
            message += f"\n{advice}"
        super().error(message)


def _add_set(command: argparse.ArgumentParser, example: str = "train.steps=100 or seeds=1,2,3") -> None:
    command.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"change a key of the spec, such as {example}; may be repeated",
    )


def _add_source_and_target(command: argparse.ArgumentParser, what: str = "language or column") -> None:
    command.add_argument("--source", metavar="S", help=f"the source's {what}")
    command.add_argument("--target", metavar="T", help=f"the target's {what}")


def _add_scoring(command: argparse.ArgumentParser, example: str) -> None:
    command.add_argument("--metrics", metavar="A,B", help="names from `raybench list`, or evaluate:NAME_OR_FOLDER")
    _add_set(command, example)
    command.add_argument("--json", action="store_true", help="print the scores as JSON")


def script_parser(default_description: str) -> argparse.ArgumentParser:
    """Returns an empty parser for a user's script, which shows the script's docstring in its --help."""
    return _Parser(
        description=sys.modules["__main__"].__doc__ or default_description,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_run_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the options that `raybench run` shares with the scripts that call `raybench.main`."""
    command.add_argument("--out", type=Path, metavar="DIR", help="the results folder (default: results/NAME)")
    _add_set(command)
    command.add_argument(
        "--time-limit",
        action="append",
        dest="set",
        type="resources.time_limit={}".format,  # it is short for --set resources.time_limit=TIME
        metavar="TIME",
        help="save and stop after this long, such as 6h; the same command resumes",
    )
    command.add_argument("--dry-run", action="store_true", help="print the searches and their cost, and stop")
    command.set_defaults(overrides={}, shows_cost=False)


def add_report_arguments(command: argparse.ArgumentParser) -> None:
    """Adds the arguments that `raybench report` shares with the scripts that call `raybench.analyse`."""
    command.add_argument(
        "sources", nargs="+", metavar="DIR|TRACKING_URI", help="a results folder, or MLflow's URI; several are merged"
    )
    command.add_argument(
        "--experiment", action="append", default=[], metavar="NAME", help="an experiment at the URI; may be repeated"
    )
    command.add_argument("--out", type=Path, metavar="DIR", help="where to write (default: report/ or reports/NAME)")
    _add_set(command, "report.metric=bleu or report.margin=1")


def parser() -> argparse.ArgumentParser:
    """Returns the parser of the `raybench` command, with a subparser for each module in commands/."""
    root = _Parser(
        prog="raybench",
        description="Compares optimizers, tuning modes and search strategies on your translation or "
        "summarization data, at equal compute, and hands back the best model.",
        epilog="Start with: raybench run quickstart",
        allow_abbrev=False,  # otherwise a new flag could break a command that abbreviates an old one
    )
    root.add_argument("--version", action="version", version=f"raybench {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        return commands.add_parser(name, help=purpose, description=description, allow_abbrev=False)

    run = add("run", "run an experiment, or resume it")
    run.add_argument("spec", metavar="SPEC", help="a YAML file, or a preset's name")
    add_run_arguments(run)

    train = add("train", "train once, such as a run's best.yaml, and keep the model")
    train.add_argument("spec", metavar="SPEC|DIR", help="a spec (its first optimizer and seed), or a results folder")
    train.add_argument("--out", type=Path, metavar="DIR", help="keep the model here; the same command resumes")
    train.add_argument(
        "--all-data", action="store_true", help="train on all pairs but a test split's, and keep the last step"
    )
    train.add_argument("--trial", metavar="ID", help="the id of a trial to train again, from the folder's trials.csv")
    _add_set(train, "train.epochs=10 or data.limit.train=null")
    train.add_argument("--json", action="store_true", help="print the scores as JSON")

    report = add("report", "write the verdicts, tables, figures and page of a run, finished or not")
    add_report_arguments(report)

    ui = add("ui", "open the MLflow UI on loopback")
    ui.add_argument("folder", type=Path, metavar="DIR", help="a results folder")
    ui.add_argument("--port", type=int, metavar="PORT", help="the port (default: 5000, or any that is free)")

    track = add("track", "sync MLflow with a results folder, however long that takes")
    track.add_argument("folder", type=Path, metavar="DIR", help="a results folder")
    track.add_argument("uri", nargs="?", metavar="URI", help="where (default: MLFLOW_TRACKING_URI, else the folder)")

    data = add("data", "show what is read from a corpus, and check it")
    data.add_argument("corpus", metavar="PATH|NAME|SPEC", help="files, a named corpus, hub:OWNER/NAME, or a spec")
    _add_source_and_target(data)
    _add_set(data, "data.splits.test=tst2013 or model.family=lstm")
    data.add_argument("--dump", action="store_true", help="print every pair as JSON Lines, with its split")

    init = add("init", "write an annotated spec for your data")
    init.add_argument("corpus", nargs="?", metavar="PATH|NAME", help="as for `data` (default: the synthetic corpus)")
    _add_source_and_target(init)
    _add_set(init, "data.task=summarization or model.family=lstm")
    init.add_argument("--out", type=Path, metavar="FILE", help="where to write (default: CORPUS.yaml)")

    score = add("score", "score outputs against references, from text files or tables")
    score.add_argument("--hyp", type=Path, required=True, metavar="FILE", help="the outputs, one a line or record")
    score.add_argument(
        "--ref", type=Path, required=True, action="append", metavar="FILE", help="the references; may be repeated"
    )
    score.add_argument("--src", type=Path, metavar="FILE", help="the sources, for a metric that reads them")
    score.add_argument("--hyp-field", metavar="NAME", help="the outputs' field in a table (default: by its name)")
    score.add_argument("--ref-field", action="append", metavar="NAME", help="the references' field; may be repeated")
    score.add_argument("--src-field", metavar="NAME", help="the sources' field")
    score.add_argument("--target", metavar="T", help="the language (default: from the references' name or script)")
    _add_scoring(score, "metrics.bleu.lowercase=true")

    evaluate = add("evaluate", "score a saved or hub model on a corpus's test split")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    evaluate.add_argument("--data", dest="corpus", required=True, metavar="PATH|NAME", help="as for `data`")
    _add_source_and_target(evaluate)
    _add_scoring(evaluate, "data.limit.test=200 or generate.max_new_tokens=128")
    evaluate.add_argument("--outputs", type=Path, metavar="FILE", help="write each output and its scores here")

    generate = add("generate", "translate or summarize each line or record of a file")
    generate.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    generate.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="text, JSON Lines or a table (default: standard input)"
    )
    generate.add_argument("--field", metavar="NAME", help="the sources' field in a table (default: by its name)")
    generate.add_argument("--json", action="store_true", help="print JSON Lines, with each id, source and output")
    _add_source_and_target(generate, "language, for a hub model or one that knows several")
    _add_set(generate, "generate.max_new_tokens=200 or data.task=summarization")

    replay = add("replay", "compare strategies on recorded learning curves, and check early stopping")
    replay.add_argument("curves", type=Path, metavar="CURVES|DIR", help="a JSON Lines file, or a results folder")
    replay.add_argument("--task", metavar="TEXT", help="only the tasks whose name holds this text")
    replay.add_argument("--repeats", type=int, default=200, metavar="N", help="runs of each strategy (default: 200)")
    replay.add_argument("--out", type=Path, metavar="DIR", help="where to write the tables and the figure")
    _add_set(replay, "strategies=random,asha or search.budget=20")

    doctor = add("doctor", "check every node, and estimate how long an experiment will take")
    doctor.add_argument("spec", nargs="?", metavar="SPEC", help="a YAML file or a preset's name, for the estimate")
    doctor.add_argument("--out", type=Path, metavar="DIR", help="the results folder whose disk is checked")
    _add_set(doctor, "resources.device=cuda or resources.storage=gs://bucket/runs")

    add("list", "list the optimizers, strategies, schedules, metrics, corpora and presets")
    return root
