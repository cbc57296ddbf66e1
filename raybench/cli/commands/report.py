"""`raybench report`: writes the report of results folders, or of experiments on a tracking server."""

import argparse
import re
from pathlib import Path

from pydantic import ValidationError

from raybench.errors import BadInput, BadSpec
from raybench.report.evidence import Evidence
from raybench.report.merging import merge
from raybench.report.writing import write_report
from raybench.results.csv_files import write_csv_files
from raybench.results.index import FolderIndex, JournalIndex
from raybench.spec import overrides
from raybench.spec.report import ReportConfig
from raybench.spec.validation_errors import explain


def command(arguments: argparse.Namespace) -> None:
    evidence = read_evidence(arguments)
    folder = output_folder(arguments, evidence)
    print(write_report(evidence, folder))
    if isinstance(evidence.records, FolderIndex) and not arguments.out:
        write_csv_files(evidence.records)
    print(f"\nReport: {folder / 'index.html'}")


def read_evidence(arguments: argparse.Namespace) -> Evidence:
    """Reads and merges the folders and tracked experiments that the arguments name, and applies --set."""
    parts: dict[str, JournalIndex] = {}
    uris = [source for source in arguments.sources if "://" in source or source == "databricks"]
    if arguments.experiment and not uris:
        raise BadInput("--experiment names an experiment at a tracking URI. A results folder needs none.")
    for source in arguments.sources:
        if source in uris:
            from raybench.tracking.reader import read_tracked  # MLflow is slow to import

            for name, records in read_tracked(source, arguments.experiment).items():
                unique_name = f"{name} ({records.id[:8]})" if name in parts else name
                parts[unique_name] = records
        else:
            parts[source] = FolderIndex.read(source)
    records = merge(parts)
    try:
        return Evidence(records, _settings(records, arguments.set))
    except BadSpec as error:
        raise BadInput(f"--set: {error}") from None


def _settings(records: JournalIndex, changes: list[str]) -> ReportConfig:
    """Returns the `report` section of the experiment's spec, with the KEY=VALUE changes of --set applied."""
    document = {"report": dict(records.start.spec["report"])}
    for key, value in overrides.parse(changes).items():
        if key.partition(".")[0] != "report":
            valid = ", ".join(f"report.{name}" for name in ReportConfig.valid_keys())
            raise BadSpec(key, f"a report can change only {valid}.")
        overrides.apply(document, key, value)
    try:
        return ReportConfig.model_validate(document["report"])
    except ValidationError as error:
        problem = explain(error)
        raise BadSpec(f"report.{problem.key}".rstrip("."), problem.problem) from None


def output_folder(arguments: argparse.Namespace, evidence: Evidence) -> Path:
    """Returns --out if it is given, else a single results folder's own report/, else reports/NAME."""
    if arguments.out:
        return Path(arguments.out)
    if isinstance(evidence.records, FolderIndex):
        evidence.records.folder.check_contained()
        return evidence.records.folder.report
    name = evidence.start.name.replace(" + ", "+")[:120]
    return Path("reports", re.sub(r"^\W|[^\w .+-]", "_", name))
