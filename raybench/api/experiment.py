"""`raybench.Experiment`: a spec that is checked against the built-in optimizers, strategies, metrics and corpora."""

from typing import Any

from raybench.engine.validation import check_spec
from raybench.spec import experiment


class Experiment(experiment.ExperimentSpec):
    """Datasets × optimizers × modes × strategies × seeds."""

    def __init__(self, /, **keys: Any) -> None:
        """Takes the keys as a file has them, and raises `BadInput` for any mistake that the spec alone shows.

        It reads no corpus, loads no model, and imports none of the code that the spec names.
        """
        super().__init__(**keys)
        check_spec(self)
