"""Which search strategy? Writes scores at equal budget, costs, ranks and verdicts, and the NMT study's rounds.

python analysis/strategies.py results/full-mode
"""

import raybench

if __name__ == "__main__":
    raybench.analyse(
        tables=["strategies", "searches", "cost", "rounds", "sweep", "strategy_verdicts", "strategy_ranks"],
        figures=["best_so_far", "strategy_differences"],
    )
