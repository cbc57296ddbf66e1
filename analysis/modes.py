"""How much tuning? Writes the modes' verdicts, what more trials would bring, and which hyperparameters matter.

python analysis/modes.py results/quickstart
"""

import raybench

if __name__ == "__main__":
    raybench.analyse(
        tables=["scores", "mode_verdicts"],
        figures=["expected_best", "importance", "mode_differences"],
    )
