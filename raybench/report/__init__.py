"""Turns an experiment's journal into the report: the answer, verdicts, warnings, tables, figures and a web page.

`writing.write_report` is the entry point, and everything reads the journal through `evidence.Evidence`.
Nothing here imports torch or Ray.
"""
