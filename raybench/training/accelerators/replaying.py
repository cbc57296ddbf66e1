"""An accelerator that replays its training steps. CUDA is one, and tests make one of a CPU."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from raybench.models.contract import MicroBatch, Seq2Seq
from raybench.optimizers.registry import OptimizerInfo
from raybench.params import Params
from raybench.training.accelerators.base import Accelerator
from raybench.training.graphs import Recorder, StepGraphs, why_not_replayed


class Replaying(Accelerator):
    """Runs each micro-batch from its shape's graph where it can, and otherwise plainly."""

    # No evaluation is replayed, and a small part of a split would be filled up to the whole split's shape.
    pads_evaluation_to_longest = True

    def __init__(
        self,
        device: torch.device,
        recorder: Recorder,
        micro_batch_tokens: int | None = None,
        rank: int = 0,
        workers: int = 1,
    ) -> None:
        super().__init__(device, micro_batch_tokens, rank, workers)
        self.graphs = StepGraphs(recorder, self.training_precision)

    def adopt(self, model: Seq2Seq) -> Seq2Seq:
        self.graphs.begin_model()
        # A model that is neither replayed nor packed would gain nothing from fixed shapes but padding.
        self.fixed_shapes = not (why_not_replayed(model) and model.why_not_packed(sum(model.most_tokens)))
        return super().adopt(model)

    def build_optimizer(self, info: OptimizerInfo, hyperparameters: Params, model: Seq2Seq) -> Optimizer:
        optimizer = super().build_optimizer(info, hyperparameters, model)
        self.graphs.begin_training(optimizer)
        return optimizer

    def forward_backward(self, model: Seq2Seq, micro_batch: MicroBatch, denominator: int, smoothing: float) -> Tensor:
        loss = self.graphs.forward_backward(model, micro_batch, denominator, smoothing)
        return super().forward_backward(model, micro_batch, denominator, smoothing) if loss is None else loss

    def release_graphs(self) -> bool:
        if not self.graphs:
            return False
        self.graphs.give_up_for_memory()
        return True
