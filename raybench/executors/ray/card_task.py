"""Runs a function in a fresh process that has a GPU, which is free again afterwards, here or on the joined cluster."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import ray
from joblib.externals import loky
from ray.exceptions import GetTimeoutError, RayTaskError

from raybench.corpora.dataset import Dataset
from raybench.executors.ray.file_transfer import pickled_own_code, register_own_code
from raybench.executors.ray.node_tasks import ClusterNodes
from raybench.optimizers.registry import OWN
from raybench.spec.recipe import Recipe
from raybench.storage.inputs import Inputs

T = TypeVar("T")

_IDLE_SECONDS = 10  # after which the process ends by itself. It would otherwise hold the card if the driver were killed

CardTask = Callable[[Callable[[], Inputs]], T]  # it is given a function that returns its corpora and model files


def run_here(task: CardTask[T], datasets: Mapping[str, Dataset], recipes: Sequence[Recipe], seconds: float) -> T:
    """Raises `TimeoutError` after `seconds`. Unlike `multiprocessing`, loky doesn't run the user's script again."""
    process = loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)
    try:
        get_inputs = partial(_local_inputs, datasets, pickled_own_code(OWN, recipes))
        result: T = process.submit(_run_quietly, task, get_inputs).result(seconds)
        return result
    finally:
        process.shutdown(kill_workers=True)


def run_on_cluster(task: CardTask[T], datasets: Mapping[str, Dataset], recipes: Sequence[Recipe], seconds: float) -> T:
    """Raises `TimeoutError` after `seconds`, which include the wait for an autoscaler to start a node."""
    remote: Any = ray.remote(num_gpus=1, max_calls=1, max_retries=0)(_run_quietly)
    with ClusterNodes().serving_inputs(datasets, recipes) as get_inputs:
        reference = remote.remote(task, get_inputs)
        try:
            result: T = ray.get(reference, timeout=seconds)
            return result
        except GetTimeoutError:
            raise TimeoutError from None
        except RayTaskError as error:
            raise error.cause from None
        finally:
            ray.cancel(reference, force=True)


def _local_inputs(datasets: Mapping[str, Dataset], own_code: bytes) -> Inputs:
    register_own_code(own_code)
    return Inputs(datasets)


def _run_quietly(task: CardTask[T], get_inputs: Callable[[], Inputs]) -> T:
    """The run's workers will give the same warnings, and stop at the same breakpoints."""
    logging.disable(logging.WARNING)
    os.environ["PYTHONBREAKPOINT"] = "0"
    return task(get_inputs)
