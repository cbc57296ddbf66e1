"""Draws the training loss and each validation metric against steps, and the score against the learning rate.

python analysis/curves.py results/quickstart --set report.mode=basic
"""

import raybench

if __name__ == "__main__":
    raybench.analyse(figures=["curves", "learning_rate"])
