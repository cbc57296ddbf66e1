"""The work that every side is given."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec

if TYPE_CHECKING:
    from raybench.models.contract import Example
    from raybench.spec.recipe import Recipe
    from raybench.training.model_and_data import ModelAndData

ROUNDS = 3
TRAINING, GREEDY, BEAM = "target tokens a second", "greedy, words a second", "beam, words a second"
PENALIZED = "beam with a length penalty, words a second"
DECODINGS = {GREEDY: (1, 0), BEAM: (4, 0)}  # the beam's width, and the length penalty
# With a penalty, `generate` stops at a guess, and raybench when no beam can win any more.
T5_DECODINGS = DECODINGS | {PENALIZED: (4, 1)}
MOST_NEW_TOKENS = 128
ON_A_GPU = 16  # times as much work in a round

LSTM_UNITS, LSTM_WORDS, LSTM_STEPS, LSTM_RATE, LSTM_DROPOUT = 256, 6000, 30, 3e-3, 0.2
LSTM_OUTPUT = 14  # tokens: the mean of the test set's references

CAUSAL = "distilbert/distilgpt2"
LORA_RANK, LORA_ALPHA, LORA_RATE = 16, 32, 1e-3


@dataclass(frozen=True)
class Setting:
    corpora: Path
    pretrained: str
    gpu: bool
    causal: str = CAUSAL

    @property
    def scale(self) -> int:
        return ON_A_GPU if self.gpu else 1

    def t5(self, corpus: str, batch_size: int) -> ExperimentSpec:
        model = {"family": "t5", "pretrained": self.pretrained, "add_characters": False, "clean_up_outputs": True}
        return self._spec(corpus, batch_size, model, learning_rate=1e-4)

    def spec_for(self, wanted: "Batches") -> ExperimentSpec:
        if not wanted.lora:
            return self.t5(wanted.corpus, wanted.size)
        model = {"family": "causal", "pretrained": self.causal, "lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA}}
        return self._spec(wanted.corpus, wanted.size, model, LORA_RATE)

    def _spec(self, corpus: str, batch_size: int, model: dict[str, Any], learning_rate: float) -> ExperimentSpec:
        data = {"flores": {"path": "flores200_dataset", "source": "en", "target": "de"}, "samsum": {"path": "samsum"}}
        return loading.load(
            {
                "data": data[corpus] | {"path": str(self.corpora / data[corpus]["path"])},
                "model": model,
                "optimizers": [{"name": "adamw", "fixed": {"lr": learning_rate}}],
                "train": {"steps": 10**6, "batch_size": batch_size},
                "metrics": "loss",
            }
        )

    def lstm(self) -> ExperimentSpec:
        sizes = {"units": LSTM_UNITS, "layers": 2, "vocabulary_size": LSTM_WORDS, "dropout": LSTM_DROPOUT}
        return loading.load(
            {
                "data": {"path": str(self.multi30k), "source": "de", "target": "en"},
                "model": sizes | {"family": "lstm", "encoder": "bi", "attention": "luong", "vocabulary": "words"},
                "optimizers": [{"name": "adam", "fixed": {"lr": LSTM_RATE}}],
                "train": {"steps": 10**6, "batch_size": 64},
            }
        )

    @property
    def lstm_sentences(self) -> int:
        """How many of the test set's are decoded."""
        return 1000 if self.gpu else 500

    @property
    def multi30k(self) -> Path:
        return self.corpora / "multi30k/tok"


class Batches(NamedTuple):
    """Those of one round of a pretrained model's training."""

    corpus: str
    size: int
    count_on_cpu: int = 1
    grouped: bool = False  # the Trainer's own, by length and evenly spread from short to long. Otherwise random
    lora: bool = False  # for a causal model with LoRA. Otherwise for T5


def open_bench(spec: ExperimentSpec, setting: Setting) -> tuple["ModelAndData", "Recipe"]:
    import torch

    from raybench.engine.plan import prepare, recipe_for
    from raybench.training.accelerators import open_accelerator
    from raybench.training.model_and_data import ModelAndData

    torch.set_num_threads(1)
    spec, datasets, optimizers = prepare(spec)
    [dataset] = datasets.values()
    accelerator = open_accelerator("cuda" if setting.gpu else "cpu", spec.resources)
    return ModelAndData(spec.model, dataset, accelerator), recipe_for(
        spec, dataset, optimizers[0], spec.search_seeds[0]
    )


def tokenized(spec: ExperimentSpec) -> dict[str, list["Example"]]:
    """By split. No weights are loaded for it."""
    from raybench.engine.plan import prepare
    from raybench.models import registry
    from raybench.training.tokens import Examples

    spec, datasets, _ = prepare(spec)
    [dataset] = datasets.values()
    model = registry.create(spec.model, dataset, weights=False)
    return {split: list(Examples(model, pairs, for_training=False)) for split, pairs in dataset.splits.items()}


def rounds_of_batches(setting: Setting, wanted: Batches) -> list[list[list["Example"]]]:
    """A round to warm up, which is small on a CPU, and then the timed ones."""
    import torch
    from transformers.trainer_pt_utils import get_length_grouped_indices

    size, count = wanted.size, wanted.count_on_cpu * setting.scale
    examples, rounds = tokenized(setting.spec_for(wanted))["train"], []
    for seed in range(ROUNDS):
        if wanted.grouped:
            lengths, dice = [len(example.source) for example in examples], torch.Generator().manual_seed(seed)
            order = get_length_grouped_indices(lengths, size, generator=dice)
            epoch = [[examples[i] for i in order[at : at + size]] for at in range(0, len(order) - size + 1, size)]
            epoch.sort(key=lambda batch: sum(len(example.source) for example in batch))
            rounds.append([epoch[int((index + 0.5) / count * len(epoch))] for index in range(count)])
        else:
            rounds.append([random.Random(f"{seed} {index}").sample(examples, size) for index in range(count)])
    small = examples[:8]
    if wanted.lora:  # SFTTrainer needs a whole batch. It has the longest example, which decides an epoch's peak memory
        by_length = sorted(examples, key=lambda example: sum(map(len, example)))
        small = [*by_length[: size - 1], by_length[-1]]
    return [rounds[0] if setting.gpu else [small], *rounds]


def forbid(output_layer: Any, token: int) -> None:
    """Two LSTMs that have barely trained would stop, or loop, by chance. Without an end mark, both do equal work."""

    def hook(layer: Any, inputs: Any, logits: Any) -> None:
        logits[..., token] = -1e4

    output_layer.register_forward_hook(hook)


def target_tokens(batches: list[list["Example"]]) -> int:
    return sum(len(example.target) for batch in batches for example in batch)


def test_rounds(setting: Setting) -> list[list[Any]]:
    """FLORES's test sources, in their own order. The first round is to warm up."""
    sources = [example.source for example in tokenized(setting.t5("flores", 64))["test"]]
    size = len(sources) if setting.gpu else 32
    return [sources[-4:], *((sources * ROUNDS)[at * size : (at + 1) * size] for at in range(ROUNDS))]
