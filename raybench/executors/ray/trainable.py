"""The trainable of every Tune trial. Its actor imports this file alone, and so starts quickly."""

from typing import Any

import ray
from ray import tune
from ray.tune.result import RESULT_DUPLICATE


class PooledTrainable(tune.Trainable):
    """Has the pool's warm workers train its configuration, and reports each evaluation as one result."""

    broker_name = ""  # is set by a subclass, since the config holds the hyperparameters alone

    def setup(self, config: dict[str, Any]) -> None:
        self._broker: Any = ray.get_actor(self.broker_name)
        self._evaluations = 0

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        result: dict[str, Any] | None = ray.get(self._broker.next_result.remote(self.trial_id))
        if result and result.get("error"):
            raise RuntimeError(result["error"])
        if result is None or "error" in result:  # this is how a trainable ends without a further result
            return {RESULT_DUPLICATE: True, "done": True}
        self._evaluations = result["training_iteration"]
        return result

    def train(self) -> dict[str, Any]:
        """Counts iterations across pauses. Tune would restore that from a checkpoint, and raybench keeps its own."""
        result: dict[str, Any] = super().train()
        return result | {"training_iteration": self._evaluations}
