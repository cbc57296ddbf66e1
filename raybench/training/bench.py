"""A model and its tokenized data: what a worker keeps warm from one training to the next."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from raybench.corpora.dataset import SPLITS, Dataset, Pairs, Split
from raybench.metrics.table import LOSS, LOSS_SIGNATURE, score_by_direction
from raybench.metrics.texts import Score, Texts
from raybench.models import table as models
from raybench.models.contract import Example, Ids, Padded, Seq2Seq
from raybench.spec.experiment import Metric
from raybench.spec.model import Generate, Model
from raybench.training.batches import micro_batches
from raybench.training.devices import Place
from raybench.training.tokens import Examples


class Text(NamedTuple):
    text: str
    capped: bool


class Bench:
    def __init__(self, spec: Model, dataset: Dataset, place: Place, model: Seq2Seq | None = None) -> None:
        """`model` is a saved one, in place of the spec's."""
        self.spec, self.dataset, self.place = spec, dataset, place
        self.model = (model or models.create(spec, dataset)).to(place.device)
        self.examples = {s: Examples(self.model, dataset.splits[s], for_training=s == "train") for s in SPLITS}
        # The test split decides nothing, not even the length of the outputs, unless it is all that there is.
        longest = max(self.examples[split].longest_target for split in SPLITS if split != "test")
        self._room = self.model.room_for(longest or self.examples["test"].longest_target)

    def pieces(self, batch: Sequence[Example]) -> Iterator[tuple[Padded, Padded]]:
        """This worker's share of a batch, as padded micro-batches of sources and targets."""
        place = self.place
        overhead = place.overhead(self.model.micro_batch_overhead)
        for piece in micro_batches(place.share(batch), overhead, place.most_tokens):
            sources, targets = zip(*piece, strict=True)
            yield Padded.of(sources, place.device), Padded.of(targets, place.device)

    def with_room(self, settings: Generate) -> Generate:
        return settings.model_copy(update={"max_new_tokens": settings.max_new_tokens or self._room})

    @torch.no_grad()
    def loss(self, split: Split) -> float:
        self.model.eval()
        examples = list(self.examples[split])
        total = sum(self.model.loss(source, target).item() for source, target in self.pieces(examples))
        return float(sum(self.place.gather(total))) / sum(len(example.target) for example in examples)

    def score(self, split: Split, metrics: Sequence[Metric], settings: Generate) -> tuple[dict[str, Score], list[Text]]:
        """The scores, and the outputs if any needed them. References are the raw text, never decoded labels."""
        outputs: list[Text] = []
        groups: dict[str, Texts] = {}
        if any(metric.name != LOSS for metric in metrics):
            sources = [example.source for example in self.examples[split]]
            outputs = generate(self.model, sources, self.with_room(settings), self.place)
            groups = _by_direction(self.dataset.splits[split], outputs)
        scores = {
            metric.name: Score(self.loss(split), LOSS_SIGNATURE)
            if metric.name == LOSS
            else score_by_direction(metric, groups)
            for metric in metrics
        }
        return scores, outputs


def _by_direction(pairs: Pairs, outputs: list[Text]) -> dict[str, Texts]:
    groups, texts = {}, (output.text for output in outputs)
    for direction in dict.fromkeys(view.direction for view in pairs.views if len(view)):
        own = list(Pairs([view for view in pairs.views if view.direction == direction]))
        sources = [pair.source.removeprefix(direction.prefix) for pair in own]
        references = [pair.references for pair in own]
        groups[str(direction)] = Texts(list(islice(texts, len(own))), references, direction.target, sources)
    return groups


@torch.no_grad()
def generate(model: Seq2Seq, sources: list[Ids], settings: Generate, place: Place) -> list[Text]:
    """Decodes in batches of like length, and returns the outputs in the sources' order."""
    model.eval()
    waiting = list(place.share(sorted(range(len(sources)), key=lambda index: -len(sources[index]))))
    done: dict[int, Text] = {}
    while len(done) < len(waiting):
        size = max(1, place.most_tokens // (len(sources[waiting[len(done)]]) * settings.width))
        indices = waiting[len(done) : len(done) + size]
        outputs = model.generate(Padded.of([sources[index] for index in indices], place.device), settings)
        for index, output in zip(indices, outputs, strict=True):
            done[index] = Text(model.decode(output.ids), output.capped)
    everyones = {index: text for part in place.gather(done) for index, text in part.items()}
    return [everyones[index] for index in range(len(sources))]
