"""Times `raybench report` on a simulated experiment of 5 datasets × 5 optimizers × 3 modes × 5 strategies.

python benchmarks/report_time.py DIR
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

from simulated import simulate

import raybench

SPEC = {
    "name": "simulated",
    "data": [{"name": name} for name in ("cnn_dailymail", "xsum", "samsum", "iwslt2017", "flores200")],
    "model": {"family": "t5"},
    "optimizers": ["sgd", "sgdm", "adam", "adamw", "nadam"],
    "modes": ["default", "basic", "full"],
    "strategies": ["random", "successive_halving", "hyperband", "asha", "tpe"],
    "seeds": [1, 10, 100, 1000],
    "train": {"steps": 270, "evals": 9},
    "search": {"budget": 9.5},
    "metrics": ["loss", "rouge1", "rouge2", "bertscore", "bleu"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the simulation is written here, unless it already is")
    folder = parser.parse_args().folder
    if not folder.exists():
        simulate(folder, SPEC)
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "raybench", "report", folder], check=True, stdout=subprocess.DEVNULL)
    wall, used = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    trials, page = len(raybench.load_results(folder).trials), (folder / "report/index.html").stat().st_size
    print(f"{trials:,} trials: {wall:.1f} s, of which {used.ru_utime + used.ru_stime:.1f} on the CPU.")
    print(f"It took {used.ru_maxrss / 1000:.0f} MB of memory, and the page has {page / 1e6:.1f} MB.")
