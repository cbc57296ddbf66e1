"""A range, as each sampling library writes it."""

import math
from typing import Any

from raybench.spec.space import Range


def for_optuna(values: Range) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if values.scale == "choice":
        return CategoricalDistribution(values.values)
    low, high = values.bounds
    if values.scale == "int":
        return IntDistribution(int(low), int(high))
    return FloatDistribution(low, high, log=values.scale == "log")


def for_hyperopt(key: str, values: Range) -> Any:
    from hyperopt import hp

    if values.scale == "choice":
        return hp.choice(key, values.values)
    low, high = values.bounds
    if values.scale == "int":
        return hp.quniform(key, low - 0.5, high + 0.5, 1)  # the ends get a whole share
    if values.scale == "log":
        return hp.loguniform(key, math.log(low), math.log(high))
    return hp.uniform(key, low, high)
