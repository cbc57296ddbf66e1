"""What the readers of results must know of each strategy. Unlike the table, this leads to no import of Ray."""

from raybench.search import halving

EVEN = ("random", "grid")  # they cover a space evenly, and stop nothing
TO_THE_END = (*EVEN, "tpe", "hyperopt")  # they stop nothing
LEARNERS = ("tpe", "hyperopt", "tpe_asha")
# These go back to earlier trials. Every other strategy is done with a trial before it pays for the next.
BY_RUNGS = {"successive_halving": halving.successive_halving, "hyperband": halving.hyperband}
