"""`raybench.analyse`, on which the scripts in analysis/ are built."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from raybench.cli import guarded, use_utf8
from raybench.cli.arguments import add_report_arguments, script_parser
from raybench.cli.commands.report import output_folder, read_evidence
from raybench.errors import BadInput, unknown
from raybench.report import figures as report_figures
from raybench.report import formats
from raybench.report import tables as report_tables
from raybench.report.verdicts import verdicts
from raybench.report.writing import files_of
from raybench.results.report_files import write_files


def analyse(*, tables: Sequence[str] = (), figures: Sequence[str] = ()) -> NoReturn:
    """Makes a script behave as `raybench report` that writes only the named tables and figures, and exits.

    docs/formats.md lists the names. The files go to `report/analysis/` in the results folder, unless --out is given.
    The tables are printed too. The script's docstring is its --help.
    """
    use_utf8()
    parser = script_parser("Writes some of the tables and figures of `raybench report`.")
    add_report_arguments(parser)
    arguments = parser.parse_args()
    sys.exit(guarded(lambda: _write(arguments, tables, figures)))


def _write(arguments: Namespace, table_names: Sequence[str], figure_names: Sequence[str]) -> None:
    _check_names("table", table_names, report_tables.NAMES)
    _check_names("figure", figure_names, report_figures.NAMES)
    evidence = read_evidence(arguments)
    comparisons = verdicts(evidence)
    tables = report_tables.build(evidence, comparisons, table_names)
    plots = report_figures.draw(evidence, comparisons, figure_names)

    folder = output_folder(arguments, evidence)
    if not arguments.out:  # with --set, these tables may disagree with the report's own, so they don't replace them
        folder /= "analysis"
    files = files_of(tables, plots)
    write_files(files, folder, "analysis")
    for table in tables:
        print(f"{formats.plain(table)}\n")
    print(f"Wrote {len(files)} files in {folder}." if files else "These results have nothing for this script.")


def _check_names(kind: str, names: Sequence[str], valid: Sequence[str]) -> None:
    if isinstance(names, str):
        raise BadInput(f"analyse takes a list of names, as in {kind}s=[{names!r}].")
    for name in names:
        if name not in valid:
            raise BadInput(unknown(kind, name, valid))
