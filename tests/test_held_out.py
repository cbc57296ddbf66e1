"""What validation and test hold, what that keeps out of train, and how the best model is chosen on it."""

import json
import unicodedata

import pytest
from corpus_files import PAIRS, read, sizes, write_aligned
from helpers import TINY, command, read_csv, run_in_process

from raybench.corpora.dataset import Pair
from raybench.errors import BadInput
from raybench.results.rows import Cell, DataSummary, Final, Measure, SearchRecord, Start
from raybench.results.selection import best_of
from raybench.spec import loading, yaml

HELD_OUT = 'The well-known "café" isn\'t open, Inga.'
SAME_SOURCES = [
    HELD_OUT,
    HELD_OUT.upper(),
    "the well @-@ known &quot; café &quot; isn &apos;t open , inga .",
    "The well-kno@@ wn `` café '' is n't open , Inga .",
    "▁The ▁well - known ▁“ café ” ▁isn ’ t ▁open , ▁İnga .",
    'the well - kno ##wn " café " is\u00adn \' t open ,\u200b inga .',
    unicodedata.normalize("NFD", HELD_OUT),
]
OTHER_SOURCES = ['The well-known "cafe" isn\'t open, Inga.', 'The well-known "café" isn\'t open, Inga?']


def write_corpus(folder, train):
    write_aligned(folder, "train", train)
    write_aligned(folder, "valid", PAIRS[30:35])
    write_aligned(folder, "test", [*PAIRS[35:], Pair(HELD_OUT, "Das bekannte Café ist nicht offen, Inga.")])


def test_a_held_out_source_is_left_out_of_train_however_it_is_written(tmp_path):
    same, others = (
        [Pair(source, "Das Lokal ist geschlossen.") for source in sources] for sources in (SAME_SOURCES, OTHER_SOURCES)
    )
    write_corpus(tmp_path, PAIRS[:31] + same + others)
    dataset = read(tmp_path).draw(1)
    assert list(dataset.splits["train"]) == PAIRS[:30] + others
    assert dataset.overlapping == 1 + len(same)

    shown = command("data", tmp_path, "--source", "en", "--target", "de", "--dump")
    assert "left out of train because their source stands in validation or test: 8" in shown.err
    assert [json.loads(line)["split"] for line in shown.out.splitlines()].count("train") == 32


def test_the_penn_treebanks_brackets_hide_no_overlap(tmp_path):
    write_aligned(tmp_path, "train", [*PAIRS, Pair("the fee -LRB- $ 5 -RRB- is due ...", "Die Gebühr ist fällig.")])
    write_aligned(tmp_path, "test", [Pair("The fee ($5) is due…", "Die Gebühr (5 $) ist fällig…")])
    assert read(tmp_path).as_it_is(1, cut=False).overlapping == 1


@pytest.mark.parametrize("keys", [{"overlap": "keep"}, {"name": "multi30k-en-de"}])
def test_a_named_corpus_or_one_key_keeps_the_overlap(keys, tmp_path):
    write_corpus(tmp_path, PAIRS)
    assert sizes(read(tmp_path, **keys).draw(1)) == [40, 5, 6]


def test_a_folder_that_only_has_a_named_corpus_name_loses_its_overlap(tmp_path):
    write_corpus(tmp_path / "xsum", PAIRS)
    shown = command("data", tmp_path / "xsum", "--source", "en", "--target", "de", "--dump")
    assert shown.out.count('"split": "train"') == 30


def test_a_corpus_that_is_its_own_test_set_is_refused_with_the_key(tmp_path):
    for split in ("train", "valid", "test"):
        write_aligned(tmp_path, split)
    with pytest.raises(BadInput, match=r"nothing to train on.*data\.overlap: keep"):
        read(tmp_path).draw(1)


def test_a_cut_leaves_no_recased_copy_in_train(tmp_path):
    write_aligned(tmp_path, "all", PAIRS + [pair._replace(source=pair.source.lower()) for pair in PAIRS])
    for seed in range(5):
        train, validation, test = (
            {pair.source.lower() for pair in pairs} for pairs in read(tmp_path).draw(seed).splits.values()
        )
        assert not train & (validation | test)


def test_canonically_equal_text_is_one_corpus(tmp_path):
    for form in ("NFC", "NFD"):
        write_aligned(tmp_path, f"{form}/all", [[unicodedata.normalize(form, side) for side in p[:2]] for p in PAIRS])
    assert read(tmp_path / "NFC").draw(1).fingerprint == read(tmp_path / "NFD").draw(1).fingerprint


@pytest.mark.parametrize("files", [["all"], ["train", "valid", "test"]])
def test_all_seeds_validate_on_the_same_pairs_and_none_trains_on_them(files, tmp_path):
    for number, name in enumerate(files):
        write_aligned(tmp_path, name, PAIRS[number :: len(files)])
    limit = {"train": 8, "validation": 3, "test": 3}
    datasets = [read(tmp_path, limit=limit).draw(seed) for seed in range(6)]
    [validation] = {frozenset(dataset.splits["validation"]) for dataset in datasets}
    assert not any(validation & {*dataset.splits["train"], *dataset.splits["test"]} for dataset in datasets)
    assert len({dataset.splits["test"].fingerprint for dataset in datasets}) > 1

    by_seed = read(tmp_path, limit=limit, validation_sample="by_seed")
    assert len({by_seed.draw(seed).splits["validation"].fingerprint for seed in range(6)}) > 1


def test_adding_the_validation_file_to_train_gives_more_pairs(tmp_path):
    pairs = [Pair(f"The pump number {n} is broken.", f"Die Pumpe Nummer {n} ist kaputt.") for n in range(220)]
    for name, part in {"train": pairs[:200], "val": pairs[200:210], "test": pairs[210:]}.items():
        write_aligned(tmp_path, name, part)
    assert sizes(read(tmp_path).draw(1)) == [200, 10, 10]
    assert sizes(read(tmp_path, splits={"train": ["train", "val"]}).draw(1)) == [205, 5, 10]
    assert sizes(read(tmp_path, splits={"train": ["train", "val", "test"]}).draw(1)) == [210, 5, 5]


def chosen_seed(finals, samples):
    """`finals` are each a seed, a loss per token and a number of tokens."""
    start = Start.model_construct(
        format=2,
        measures={"loss": Measure(maximize=False, scale=1)},
        data={"d": DataSummary(splits={}, findings=[], validation=samples)},
    )
    candidates = [
        (
            SearchRecord(cell=Cell("d", "adam", "basic", "random", seed)),
            Final(key="", curve=[], validation={"loss": loss}, validation_tokens=tokens),
        )
        for seed, loss, tokens in finals
    ]
    return best_of(candidates, [start], "loss")[0].cell.seed


def test_the_best_model_is_chosen_by_scores_that_can_be_compared():
    assert chosen_seed([(1, 2.85, 100), (2, 2.76, 100)], {1: "same", 2: "same"}) == 2
    assert chosen_seed([(1, 2.85, 100), (2, 2.76, 100)], {1: "hard", 2: "easy"}) == 1
    # Shorter tokens are easier to predict, and the text as a whole isn't.
    assert chosen_seed([(1, 2.85, 100), (2, 2.76, 110)], {1: "same", 2: "same"}) == 1


def test_what_was_found_in_the_data_is_stored_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow
    corpus = tmp_path / "corpus"
    write_corpus(corpus, [*PAIRS[:31], Pair("The cat is alone.", "")])
    write_aligned(corpus, "valid", [*PAIRS[30:34], Pair("The cat sits. " * 30, "Die Katze ist müde.")])
    data = {"name": "cats", "path": str(corpus), "source": "en", "target": "de", "limit": {"test": 2}}
    overrides = {"data": data, "modes": "default", "train.steps": 1, "model.max_source_tokens": 60}
    folder = run_in_process(tmp_path / "out", overrides).folder
    assert yaml.read(folder.spec)[0]["data"][0]["overlap"] == "remove"

    shown = command("report", folder.root)
    assert "on cats (2 of the 6 test pairs)" in shown.out
    for name in ("index.html", "summary.md"):
        text = (folder.report / name).read_text("utf-8")
        assert "left out because one side is empty: 1" in text
        assert "stands in validation or test: 1" in text
        assert "1 of the 5 validation sources are cut at 60 tokens" in text
    for table in (folder.report / "tables").glob("*-cats.*"):
        assert "2 of the 6 test pairs" in table.read_text("utf-8"), table.name
    assert [row["used"] for row in read_csv(folder.report / "tables/splits-cats.csv")] == ["30", "5", "2"]


def test_a_spec_object_keeps_what_it_states():
    spec = loading.load(TINY, {"data.validation_sample": "shared"})
    assert loading.load(spec) == spec
    assert "validation_sample" in loading.load(spec).data[0].model_fields_set
    assert "vocabulary_size" not in loading.load(spec).model.model_fields_set
