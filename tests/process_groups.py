"""Real processes that share a training, without Ray, and a short training to compare them by."""

import os
import pickle

import torch
from torch import distributed, multiprocessing

from raybench.training.trainer import Trainer

# Batches of 7, 7 and 1: two workers get unequal shares, and at an epoch's end one gets nothing.
UNEVEN = {
    "data.limit": {"train": 15, "validation": 7, "test": 1},
    "train": {"steps": 7, "batch_size": 7, "evals": 1},
    "optimizers": [{"name": "sgdm", "fixed": {"lr": 0.1, "weight_decay": 0.01}}],  # Adam would hide a wrong divisor
}


def in_process_group(folder, work, *arguments, workers=2, backend="gloo"):
    """What `work(rank, *arguments)` returns in each process."""
    start = "spawn" if torch.cuda.is_available() else "fork"  # forking saves the imports, but CUDA doesn't survive it
    multiprocessing.start_processes(_run_rank, (workers, backend, folder, work, arguments), workers, start_method=start)
    return [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(workers)]


def _run_rank(rank, workers, backend, folder, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    distributed.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=workers)
    (folder / f"rank{rank}").write_bytes(pickle.dumps(work(rank, *arguments)))
    distributed.destroy_process_group()


def outcome(model_and_data, recipe, state=None):
    """All that a training gives, in a form that `torch.testing.assert_close` compares."""
    training = Trainer(model_and_data, recipe)
    if state:
        training.load_state_dict(state)
    training.train(recipe.length)
    evaluation = training.evaluate(recipe.metrics)
    _, outputs = model_and_data.score("validation", recipe.metrics, recipe.generate)
    return {
        "weights": training.evaluated_weights(),
        "train loss": torch.tensor(evaluation.train_loss),
        "scores": {name: torch.tensor(value) for name, value in evaluation.scores.items()},
        "outputs": [list(output.text.encode()) for output in outputs],
        "test loss": torch.tensor(model_and_data.loss("test")),
    }
