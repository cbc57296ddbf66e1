"""The type of a trial's hyperparameters. The spec and the journal both use it, and neither imports the other."""

Value = bool | int | float | str | None
Params = dict[str, Value]
