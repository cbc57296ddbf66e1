"""From a question to a model in use, and to tables in a paper: T5-small on SAMSum, through the public API alone.

python examples/samsum_to_paper.py                 # downloads SAMSum and T5-small. It needs pdflatex
python examples/samsum_to_paper.py --data samsum/  # a copy of your own

It trains for 160 steps in all, so that a CPU will do. That is too little to decide anything. Run it again to resume.
"""

import argparse
import logging
import subprocess
import sys
from pathlib import Path

import raybench

NEW_DIALOGUES = [
    "Mia: Are you still coming to the market on Saturday?\n"
    "Tom: Yes, but my bike has a flat tyre.\n"
    "Mia: I can pick you up at 9.\n"
    "Tom: Perfect, thanks!",
    "Ravi: The printer on the second floor is out of toner again.\n"
    "Elsa: I ordered some yesterday. It arrives on Monday.\n"
    "Ravi: Then I'll print the contracts downstairs.",
]


def study(corpus: Path | None) -> raybench.Experiment:
    """Asks whether Adam or Adafactor suits T5-small better, each with its learning rate tuned."""
    limit = {"train": 400, "validation": 16, "test": 24}
    data = {"name": "samsum", "path": corpus, "limit": limit, "overlap": "remove"}  # train repeats some test dialogues
    return raybench.Experiment(
        name="samsum-to-paper",
        data=data,
        model={"pretrained": "google-t5/t5-small", "max_source_tokens": 256},
        optimizers=["adam", "adafactor"],
        train={"steps": 16, "batch_size": 4, "evals": 2, "warmup_ratio": 0.1},
        search={"budget": 3},
        generate={"max_new_tokens": 64, "no_repeat_ngram_size": 3},
    )


def compile_article(tables: Path, folder: Path) -> Path:
    """Sets the report's tables, unedited, in a portrait article. It stops if any box is overfull."""
    folder.mkdir(exist_ok=True)
    lines = [r"\documentclass[11pt,a4paper]{article}", r"\usepackage{booktabs}", r"\begin{document}"]
    lines.append(r"\section*{Optimizers for T5-small on SAMSum}")
    for table in sorted(set(tables.glob("*.tex")) - {tables / "all.tex"}):
        (folder / table.name).write_bytes(table.read_bytes())
        lines.append(rf"\input{{{table.stem}}}")
    (folder / "article.tex").write_text("\n".join([*lines, r"\end{document}", ""]), encoding="utf-8")

    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "article.tex"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    log = (folder / "article.log").read_text(encoding="latin-1")
    faults = [line for line in log.splitlines() if line.startswith("Overfull") or "Float too large" in line]
    if faults:
        sys.exit("\n".join(["The tables don't fit:", *faults]))
    return folder / "article.pdf"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with SAMSum's files (default: download them)")
    parser.add_argument("--out", type=Path, default=Path("results/samsum-to-paper"), help="default: %(default)s")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("raybench").setLevel(logging.INFO)

    results = raybench.run(study(arguments.data), arguments.out / "study")
    print(results)

    model = raybench.train(results.path / "best.yaml", arguments.out / "model", overrides={"train.steps": 64})
    print(f"\nThe winner, trained four times as long, is in {model.path}. Its test scores:")
    print(", ".join(f"{name} {value:.3f}" for name, value in model.test.items()))

    for dialogue, summary in zip(NEW_DIALOGUES, raybench.generate(model, NEW_DIALOGUES), strict=True):
        print(f"\n{dialogue}\n=> {summary}")

    article = compile_article(results.path / "report" / "tables", arguments.out / "article")
    print(f"\n{article} has the study's tables, and no overfull box.")


if __name__ == "__main__":
    main()
