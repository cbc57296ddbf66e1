"""What the scripts in analysis/ share."""

import argparse
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NoReturn

from raybench.cli import guarded, speak_utf8
from raybench.cli.arguments import report_parser
from raybench.cli.commands.report import evidence_of, folder_of
from raybench.report import formats
from raybench.report.evidence import Evidence
from raybench.report.table import Table
from raybench.report.writing import files_of
from raybench.results.report_files import write_files

if TYPE_CHECKING:
    from raybench.report.canvas import Plot

Parts = Callable[[Evidence], Iterable["Table | Plot"]]


def analyse(parts: Parts, about: str | None) -> NoReturn:
    """Makes a script that takes the arguments of `raybench report`, and writes the tables and figures of `parts`."""
    speak_utf8()
    parser = argparse.ArgumentParser(
        description=about, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments = report_parser(parser).parse_args()

    def write() -> None:
        evidence = evidence_of(arguments)
        made, folder = list(parts(evidence)), folder_of(arguments, evidence)
        if not arguments.out:  # other settings must not leave the report at odds with its own tables
            folder /= "analysis"
        write_files(files := files_of(made), folder, "analysis")
        for table in made:
            if isinstance(table, Table) and table.rows:
                print(f"{table.caption}:\n{formats.grid(table)}\n{table.about}\n")
        print(f"Wrote {len(files)} files in {folder}." if files else "These results have nothing for this script.")

    sys.exit(guarded(write))
