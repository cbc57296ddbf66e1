"""Ray as its guides use it: one `TorchTrainer`, or one inside each Tune trial. A training is one step of one weight.

python -m versus.plain_ray bare|nested FOLDER
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

from ray import train
from ray.train.torch import TorchTrainer

from raybench.executors.layout import Node
from raybench.executors.ray import cluster

TRIALS = 4
# What a user who has read the source can turn down.
TUNED = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}


def one_step(config: dict[str, Any]) -> None:
    import torch

    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    weight.backward()
    optimizer.step()
    Path(config["folder"], "steps", str(time.time())).touch()


def fit(config: dict[str, Any]) -> None:
    where: Any = train.RunConfig(name=str(time.time()), storage_path=config["folder"])
    TorchTrainer(one_step, train_loop_config=config, run_config=where).fit()


if __name__ == "__main__":
    mode, folder = sys.argv[1:]
    Path(folder, "steps").mkdir()
    os.environ.update(TUNED if mode == "nested" else {})
    with cluster.started(Node(cpus=2)):  # `ray.init`, kept on loopback
        if mode == "bare":
            fit({"folder": folder})
        else:
            from ray import tune

            one_by_one = tune.TuneConfig(num_samples=TRIALS, max_concurrent_trials=1, reuse_actors=True)
            where = tune.RunConfig(storage_path=folder)
            tune.Tuner(fit, param_space={"folder": folder}, tune_config=one_by_one, run_config=where).fit()
