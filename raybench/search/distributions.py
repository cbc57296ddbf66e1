"""Converts a range of the search space to each sampling library's distribution."""

import math
from typing import Any

from raybench.spec.space import Range


def for_optuna(values: Range) -> Any:
    """Returns the range as an Optuna distribution."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if values.scale == "choice":
        return CategoricalDistribution(values.values)
    low, high = values.bounds
    if values.scale == "int":
        return IntDistribution(int(low), int(high))
    return FloatDistribution(low, high, log=values.scale == "log")


def for_hyperopt(key: str, values: Range) -> Any:
    """Returns the range as a HyperOpt expression, labelled `key`."""
    from hyperopt import hp

    if values.scale == "choice":
        return hp.choice(key, values.values)
    low, high = values.bounds
    if values.scale == "int":
        return hp.quniform(key, low - 0.5, high + 0.5, 1)  # so that the ends are as likely as the rest
    if values.scale == "log":
        return hp.loguniform(key, math.log(low), math.log(high))
    return hp.uniform(key, low, high)
