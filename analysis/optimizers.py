"""Which optimizer? Writes test scores, tuned values, ranks and verdicts, and the optimizer study's claims.

python analysis/optimizers.py results/quickstart
python analysis/optimizers.py http://localhost:5000 --experiment basic-mode --experiment full-mode
"""

import raybench

if __name__ == "__main__":
    raybench.analyse(
        tables=["scores", "hyperparameters", "published", "optimizer_verdicts", "optimizer_ranks", "claims"],
        figures=["optimizer_differences"],
    )
