"""A model and its tokenized data: what a worker keeps warm from one training to the next."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from raybench.corpora.dataset import SPLITS, Dataset, Pairs, Split
from raybench.metrics.registry import LOSS, LOSS_SIGNATURE, PADDED_LOSS_SIGNATURE, score_by_direction
from raybench.metrics.texts import Score, Texts
from raybench.models import registry as models
from raybench.models.contract import Example, Ids, Padded, Seq2Seq
from raybench.spec.experiment import Metric
from raybench.spec.model import Generate, Model
from raybench.training.accelerators import Accelerator
from raybench.training.memory import MicroBatchLimit
from raybench.training.shapes import BatchShape
from raybench.training.tokens import Examples


class DecodedText(NamedTuple):
    text: str
    capped: bool


class ModelAndData:
    def __init__(self, spec: Model, dataset: Dataset, accelerator: Accelerator, model: Seq2Seq | None = None) -> None:
        """`model` is a saved one, in place of the spec's."""
        self.spec, self.dataset, self.accelerator = spec, dataset, accelerator
        self.model = accelerator.adopt(model or models.create(spec, dataset))
        self.examples = {s: Examples(self.model, dataset.splits[s], for_training=s == "train") for s in SPLITS}
        # The test split decides nothing, not even the length of the outputs, unless it is all that there is.
        seen = [self.examples[split] for split in SPLITS if split != "test"]
        seen = seen if any(seen) else [self.examples["test"]]
        over_double = sum(examples.count_over_double() for examples in seen) / max(1, sum(map(len, seen)))
        self._room = self.model.room_for(max(examples.longest_target for examples in seen), over_double)
        self._evaluation, self._decoding = (
            MicroBatchLimit(accelerator, "evaluation"),
            MicroBatchLimit(accelerator, "decoding"),
        )
        self.loss_on_padding = False  # like the weights, it is that of the training that has the bench

    def counted(self, examples: Iterable[Example]) -> list[Example]:
        """With every target token that the loss counts."""
        return list(map(self.model.with_padding, examples) if self.loss_on_padding else examples)

    def largest(self, rows: int, *splits: Split) -> BatchShape:
        """That a batch of so many rows from these splits can have."""
        sources, targets = zip(*self.counted(self.examples[split].longest for split in splits), strict=True)
        return BatchShape(rows, max(map(len, sources)), max(map(len, targets)))

    def _largest_scored(self, split: Split) -> BatchShape:
        """The same for validation and test, so that a device that compiles needs one set of programs for both."""
        splits: list[Split] = [split, "validation", "test"]
        return self.largest(max(len(self.examples[name]) for name in splits), *splits)

    def pieces(
        self, batch: Sequence[Example], limit: MicroBatchLimit | None = None, largest: BatchShape | None = None
    ) -> Iterator[tuple[Padded, Padded]]:
        """This worker's share of a batch, as padded micro-batches of sources and targets."""
        accelerator, limit = self.accelerator, limit or self._evaluation
        accelerator.expect(self.model, largest or self.largest(len(batch), *SPLITS), limit.tokens)
        for piece in accelerator.cut(self.model, accelerator.share(batch), limit.tokens):
            limit.trying(*zip(*piece, strict=True))
            yield accelerator.pad(piece)
            accelerator.on_progress()

    def with_output_limit(self, settings: Generate) -> Generate:
        return settings.model_copy(update={"max_new_tokens": settings.max_new_tokens or self._room})

    @torch.no_grad()
    def loss(self, split: Split) -> float:
        self.model.eval()
        examples = self.counted(self.examples[split])
        total = self._evaluation.fit(lambda: self._summed_loss(examples, self._largest_scored(split)))
        return sum(self.accelerator.gather(total)) / sum(len(example.target) for example in examples)

    def target_tokens(self, split: Split) -> int:
        """Counts the tokens over which the split's loss is a mean."""
        return sum(len(example.target) for example in self.counted(self.examples[split]))

    def _summed_loss(self, examples: Sequence[Example], largest: BatchShape) -> float:
        total = self.accelerator.total()
        for source, target in self.pieces(examples, largest=largest):
            total += self.model.loss(source, target)
            self.accelerator.end_piece(total)
        return total.item()

    def score(
        self, split: Split, metrics: Sequence[Metric], settings: Generate
    ) -> tuple[dict[str, Score], list[DecodedText]]:
        """The scores, and the outputs if any needed them. References are the raw text, never decoded labels."""
        outputs: list[DecodedText] = []
        groups: dict[str, Texts] = {}
        if any(metric.name != LOSS for metric in metrics):
            outputs = self._outputs(split, self.with_output_limit(settings))
            groups = _by_direction(self.dataset.splits[split], outputs, self.accelerator.on_progress)
        padded = PADDED_LOSS_SIGNATURE.format(width=self.model.most_tokens[1])
        signature = padded if self.loss_on_padding else LOSS_SIGNATURE
        scores = {
            metric.name: Score(self.loss(split), signature)
            if metric.name == LOSS
            else score_by_direction(metric, groups)
            for metric in metrics
        }
        return scores, outputs

    def _outputs(self, split: Split, settings: Generate) -> list[DecodedText]:
        sources = [example.source for example in self.examples[split]]
        largest = self._largest_scored(split)
        if not self.model.takes_language_tags:
            return generate(self.model, sources, settings, self.accelerator, self._decoding, largest)
        outputs: list[DecodedText] = []
        for view in filter(len, self.dataset.splits[split].views):
            self.model.select_direction(view.direction)
            own = sources[len(outputs) : len(outputs) + len(view)]
            outputs += generate(self.model, own, settings, self.accelerator, self._decoding, largest)
        return outputs


def _by_direction(pairs: Pairs, outputs: list[DecodedText], on_progress: Callable[[], None]) -> dict[str, Texts]:
    groups, texts = {}, (output.text for output in outputs)
    for direction in dict.fromkeys(view.direction for view in pairs.views if len(view)):
        own = list(Pairs([view for view in pairs.views if view.direction == direction]))
        sources = [pair.source.removeprefix(direction.prefix) for pair in own]
        references = [pair.references for pair in own]
        groups[str(direction)] = Texts(
            list(islice(texts, len(own))), references, direction.target, sources, on_progress
        )
    return groups


@torch.no_grad()
def generate(
    model: Seq2Seq,
    sources: list[Ids],
    settings: Generate,
    accelerator: Accelerator,
    limit: MicroBatchLimit | None = None,
    largest: BatchShape | None = None,
) -> list[DecodedText]:
    """Decodes in batches of like length, and returns the outputs in the sources' order."""
    model.eval()
    allowed = limit or MicroBatchLimit(accelerator, "decoding")
    waiting = list(accelerator.share(sorted(range(len(sources)), key=lambda index: -len(sources[index]))))
    done: dict[int, DecodedText] = {}
    rows, longest, _ = largest or (len(sources), max(map(len, sources), default=0), 0)
    decoded = BatchShape(rows * settings.width, longest, 0)

    def decode_next() -> None:
        accelerator.expect(model, decoded, allowed.tokens)
        size = accelerator.decoded_together(len(sources[waiting[len(done)]]), settings, allowed.tokens)
        indices = waiting[len(done) : len(done) + size]
        allowed.trying(rows := [sources[index] for index in indices], copies=settings.width)
        for index, output in zip(indices, accelerator.decode(model, rows, settings), strict=True):
            done[index] = DecodedText(model.decode(output.ids), output.capped)

    while len(done) < len(waiting):
        allowed.fit(decode_next)
        accelerator.on_progress()
    everyones = {index: text for part in accelerator.gather(done) for index, text in part.items()}
    return [everyones[index] for index in range(len(sources))]
