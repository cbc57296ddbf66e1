"""`raybench report`, and what the scripts in analysis/ share with it."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from pydantic import ValidationError

from raybench.cli import guarded, speak_utf8
from raybench.cli.arguments import report_parser
from raybench.errors import BadInput, BadSpec
from raybench.records.results import Records, Results, load_results
from raybench.records.tables import write_tables
from raybench.records.written import write_files
from raybench.report import formats
from raybench.report.evidence import Evidence
from raybench.report.merging import merge
from raybench.report.table import Table
from raybench.report.writing import files_of, write_report
from raybench.spec import loading, overrides
from raybench.spec.report import Report

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

Parts = Callable[[Evidence], Iterable["Table | Plot"]]


def report(arguments: argparse.Namespace) -> None:
    evidence = _evidence(arguments)
    folder = _folder(arguments, evidence)
    print(write_report(evidence, folder))
    if isinstance(evidence.records, Results) and not arguments.out:
        write_tables(evidence.records)
    print(f"\nReport: {folder / 'index.html'}")


def analyse(parts: Parts, about: str | None) -> NoReturn:
    """Makes a script that takes the arguments of `raybench report`, and writes the tables and figures of `parts`."""
    speak_utf8()
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments = report_parser(parser).parse_args()

    def write() -> None:
        evidence = _evidence(arguments)
        made, folder = list(parts(evidence)), _folder(arguments, evidence)
        write_files(files := files_of(made), folder, "analysis")
        for table in made:
            if isinstance(table, Table) and table.rows:
                print(f"{table.caption}:\n{formats.grid(table)}\n{table.about}\n")
        print(f"Wrote {len(files)} files in {folder}." if files else "These results have nothing for this script.")

    sys.exit(guarded(write))


def _evidence(arguments: argparse.Namespace) -> Evidence:
    parts: dict[str, Records] = {}
    uris = [source for source in arguments.sources if "://" in source or source == "databricks"]
    if arguments.experiment and not uris:
        raise BadInput("--experiment chooses among those of a tracking URI. A results folder needs none.")
    for source in arguments.sources:
        if source in uris:
            from raybench.tracking.reader import read_tracked

            for name, records in read_tracked(source, arguments.experiment).items():
                parts[f"{name} ({records.id[:8]})" if name in parts else name] = records
        else:
            parts[source] = load_results(source)
    records = merge(parts)
    try:
        return Evidence(records, _settings(records, arguments.set))
    except BadSpec as error:
        raise BadInput(f"--set: {error}") from None


def _settings(records: Records, changes: list[str]) -> Report:
    document = {"report": dict(records.start.spec["report"])}
    for key, value in overrides.parse(changes).items():
        if key.partition(".")[0] != "report":
            raise BadSpec(key, f"a report can change only {', '.join(f'report.{k}' for k in Report.valid_keys())}.")
        overrides.apply(document, key, value)
    try:
        return Report.model_validate(document["report"])
    except ValidationError as error:
        problem = loading.explain(error)
        raise BadSpec(f"report.{problem.key}".rstrip("."), problem.problem) from None


def _folder(arguments: argparse.Namespace, evidence: Evidence) -> Path:
    if arguments.out:
        return Path(arguments.out)
    if isinstance(evidence.records, Results):
        evidence.records.folder.check_contained()
        return evidence.records.folder.report
    return Path("reports", re.sub(r"^\W|[^\w .+-]", "_", evidence.start.name.replace(" + ", "+")[:120]))
