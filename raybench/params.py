"""What both the spec and the journal need, since neither imports the other."""

AUTO = "auto"  # the default strategy, which is the one that starts from priors
MIN_RACE_SEEDS = 3  # the default of `search.min_seeds`, and its least value

Value = bool | int | float | str | None
Params = dict[str, Value]  # a trial's hyperparameters
