"""BERTScore's cache of references, and its batches on an accelerator, against the bert-score library."""

import bert_score
import pytest
import torch
from helpers import CPU, model_and_recipe
from small_bert import OUTPUTS, REFERENCES, save_bert

from raybench.metrics import bertscore, embeddings
from raybench.metrics.texts import Texts
from raybench.placement import Placement
from raybench.spec.metric import Metric


class Compiling(Placement):
    compiles = True


@pytest.fixture(scope="module")
def folder(tiny_t5, tmp_path_factory):
    return str(save_bert(tmp_path_factory.mktemp("encoder"), tiny_t5))


@pytest.fixture(scope="module")
def expected(folder):
    return bert_score.score(OUTPUTS, REFERENCES, model_type=folder, num_layers=2, batch_size=1)[2].tolist()


@pytest.fixture
def shapes(folder, monkeypatch):
    """Starts with nothing kept, and lists the shape of each batch that the network gets."""
    bertscore._scorer.cache_clear()
    monkeypatch.setattr(bertscore, "_references", embeddings.EmbeddingCache(2**20))
    found = []
    layer = bertscore._scorer(folder, 2, False)._network.embeddings
    layer.register_forward_hook(lambda module, inputs, output: found.append(tuple(output.shape[:2])))
    return found


def scores(folder, placement=CPU.placement, layer=2):
    return bertscore.score(Texts(OUTPUTS, REFERENCES, placement=placement), folder, layer, False).examples()


def test_references_are_embedded_once_and_a_cpu_has_the_librarys_very_scores(folder, expected, shapes):
    assert scores(folder) == expected
    assert len(shapes) == len(OUTPUTS) + sum(map(len, REFERENCES))
    shapes.clear()
    assert scores(folder) == expected
    assert len(shapes) == len(OUTPUTS)
    assert scores(folder, layer=1) == bert_score.score(OUTPUTS, REFERENCES, folder, 1, batch_size=1)[2].tolist()


def test_a_full_cache_keeps_a_part_of_the_split_and_gives_way_to_another(folder, expected, shapes):
    scores(folder)
    needed, first = bertscore._references.bytes, len(shapes)
    cache = bertscore._references = embeddings.EmbeddingCache(needed // 2)
    cache.add("another split's", torch.zeros(needed // 8), wanted=())
    for _ in range(2):
        shapes.clear()
        assert scores(folder) == expected
    assert len(OUTPUTS) < len(shapes) < first
    assert cache.get("another split's") is None
    assert 0 < sum(kept.untyped_storage().nbytes() for kept in cache._kept.values()) == cache.bytes <= needed // 2


def test_a_device_that_compiles_gets_few_shapes(folder, expected, shapes, caplog):
    assert scores(folder, Compiling(CPU.device)) == pytest.approx(expected, abs=1e-6)
    assert shapes[:-1] == [(4096 // 48, 48)] and shapes[-1][0] == 1  # the model's longest, and then the self-check
    shapes.clear()
    bertscore.score(Texts(["dog"], [REFERENCES[0]], placement=Compiling(CPU.device)), folder, 2, False)
    assert shapes == [(128, 32)] and not caplog.text


@pytest.mark.parametrize("damage", [lambda hidden: hidden.flip(1), lambda hidden: hidden[5000]])
def test_a_broken_device_says_so_once_and_the_host_scores(folder, expected, shapes, damage, caplog):
    class Broken(Compiling):
        def to_host(self, hidden):
            return [damage(hidden)]

    assert scores(folder, Broken(CPU.device)) == scores(folder, Broken(CPU.device)) == expected
    assert caplog.text.count("failed its self-check") == 1


@pytest.mark.parametrize(("room", "warnings"), [(200, 0), (0, 1)])
def test_a_full_card_gets_smaller_batches_or_none(folder, expected, shapes, room, warnings, caplog):
    class Cramped(Compiling):
        def shard_rows(self, rows):
            if rows.numel() > room:
                raise torch.OutOfMemoryError
            return rows

    for _ in range(2):
        assert scores(folder, Cramped(CPU.device)) == pytest.approx(expected, abs=1e-6)
    assert (max(rows for rows, _ in shapes) > 1) == (not warnings)
    assert caplog.text.count("Lower resources.slots_per_gpu") == len(caplog.records) == warnings


def test_a_trial_scores_on_its_own_device(folder, shapes, monkeypatch):
    loaded, recipe = model_and_recipe({"model": {"family": "lstm", "units": 4}, "generate.min_new_tokens": 2})
    monkeypatch.setattr(CPU, "placement", Compiling(CPU.device))
    loaded.score("test", [Metric(name="bertscore", model=folder, layer=2)], recipe.generate)
    assert shapes[0] == (128, 32)
