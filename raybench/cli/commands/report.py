"""`raybench report`."""

import argparse
import re
from pathlib import Path

from pydantic import ValidationError

from raybench.errors import BadInput, BadSpec
from raybench.report.evidence import Evidence
from raybench.report.merging import merge
from raybench.report.writing import write_report
from raybench.results.csv_files import write_tables
from raybench.results.index import FolderIndex, JournalIndex
from raybench.spec import overrides
from raybench.spec.report import ReportConfig
from raybench.spec.validation_errors import explain


def command(arguments: argparse.Namespace) -> None:
    evidence = evidence_of(arguments)
    folder = folder_of(arguments, evidence)
    print(write_report(evidence, folder))
    if isinstance(evidence.records, FolderIndex) and not arguments.out:
        write_tables(evidence.records)
    print(f"\nReport: {folder / 'index.html'}")


def evidence_of(arguments: argparse.Namespace) -> Evidence:
    parts: dict[str, JournalIndex] = {}
    uris = [source for source in arguments.sources if "://" in source or source == "databricks"]
    if arguments.experiment and not uris:
        raise BadInput("--experiment chooses among those of a tracking URI. A results folder needs none.")
    for source in arguments.sources:
        if source in uris:
            from raybench.tracking.reader import read_tracked

            for name, records in read_tracked(source, arguments.experiment).items():
                parts[f"{name} ({records.id[:8]})" if name in parts else name] = records
        else:
            parts[source] = FolderIndex.read(source)
    records = merge(parts)
    try:
        return Evidence(records, _settings(records, arguments.set))
    except BadSpec as error:
        raise BadInput(f"--set: {error}") from None


def _settings(records: JournalIndex, changes: list[str]) -> ReportConfig:
    document = {"report": dict(records.start.spec["report"])}
    for key, value in overrides.parse(changes).items():
        if key.partition(".")[0] != "report":
            raise BadSpec(
                key, f"a report can change only {', '.join(f'report.{k}' for k in ReportConfig.valid_keys())}."
            )
        overrides.apply(document, key, value)
    try:
        return ReportConfig.model_validate(document["report"])
    except ValidationError as error:
        problem = explain(error)
        raise BadSpec(f"report.{problem.key}".rstrip("."), problem.problem) from None


def folder_of(arguments: argparse.Namespace, evidence: Evidence) -> Path:
    if arguments.out:
        return Path(arguments.out)
    if isinstance(evidence.records, FolderIndex):
        evidence.records.folder.check_contained()
        return evidence.records.folder.report
    return Path("reports", re.sub(r"^\W|[^\w .+-]", "_", evidence.start.name.replace(" + ", "+")[:120]))
