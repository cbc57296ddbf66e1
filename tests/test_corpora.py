import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybench.corpora import grammar, languages
from raybench.corpora.corpus import read_corpus
from raybench.corpora.dataset import Pair
from raybench.errors import BadInput
from raybench.spec.data import Data

PAIRS = [Pair(f"cat {n} „sits“", f"Katze {n} müde") for n in range(40)]
RECORDS = [{"en": source, "de": target} for source, target in PAIRS]


def read(path, **keys):
    return read_corpus(Data(path=path, **{"source": "en", "target": "de"} | keys))


def write_aligned(folder, name, pairs=PAIRS, sides=("en", "de"), encoding="utf-8", newline="\n"):
    for side, lines in zip(sides, zip(*pairs, strict=True), strict=True):
        (folder / f"{name}.{side}").write_bytes("".join(line + newline for line in lines).encode(encoding))


def sizes(dataset):
    return [len(dataset.splits[split]) for split in ("train", "validation", "test")]


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"newline": "\r\n"},
        {"newline": "\r"},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"sides": ("eng", "deu_Latn")},
    ],
)
def test_aligned_files_however_they_were_saved(form, tmp_path):
    write_aligned(tmp_path, "corpus", **form)
    assert read(tmp_path).splits == read(tmp_path / "corpus").splits == {"train": PAIRS}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
        ("a.json", "\n".join(map(json.dumps, RECORDS)).encode()),
        (
            "a.jsonl",
            "\r\n\r\n".join(json.dumps({"translation": record}) for record in RECORDS).encode("utf-8-sig"),
        ),
        ("a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, RECORDS)).encode())),
    ],
    ids=["array", "lines named json", "nested", "gzipped"],
)
def test_json_gives_the_same_dataset_as_aligned_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    write_aligned(tmp_path, "corpus")
    assert read(tmp_path / name).draw(1).fingerprint == read(tmp_path / "corpus").draw(1).fingerprint


lines = st.text(st.characters(exclude_characters="\n\0", exclude_categories=["Cs"]), max_size=10).map("x{}x".format)


@given(st.lists(st.builds(Pair, lines, lines), min_size=1, max_size=5))
def test_no_character_shifts_a_line(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("any")
    write_aligned(folder, "train", pairs)
    (folder / "train.jsonl").write_text("\n".join(json.dumps({"en": s, "de": t}, ensure_ascii=False) for s, t in pairs))
    assert read(folder).splits["train"] == read(folder / "train.jsonl").splits["train"] == pairs


def test_splits_are_found_by_their_usual_names_or_given(tmp_path):
    for name, part in {"train.tok": PAIRS[:30], "dev": PAIRS[30:36], "test_2016": PAIRS[36:]}.items():
        write_aligned(tmp_path, name, part)
    assert sizes(read(tmp_path).draw(1)) == [30, 6, 4]
    write_aligned(tmp_path, "test_2017", PAIRS[38:])
    with pytest.raises(BadInput, match=r"test_2016 and test_2017 could each be test. Choose with data.splits.test"):
        read(tmp_path)
    assert sizes(read(tmp_path, splits={"test": "test_2017"}).draw(1)) == [30, 6, 2]


def test_missing_splits_are_cut_by_seed_and_share_no_source(tmp_path):
    write_aligned(tmp_path, "all", PAIRS + [Pair(source, "anders") for source, _ in PAIRS])
    corpus = read(tmp_path)
    dataset = corpus.draw(1)
    assert sizes(dataset) == [64, 8, 8]
    assert sum(len({pair.source for pair in pairs}) for pairs in dataset.splits.values()) == 40
    assert dataset == corpus.draw(1) != corpus.draw(2)


def test_a_limit_draws_a_subset_by_seed(tmp_path):
    write_aligned(tmp_path, "train")
    write_aligned(tmp_path, "dev")
    write_aligned(tmp_path, "test")
    small, large = (read(tmp_path, limit={"train": most}) for most in (5, 20))
    assert set(small.draw(1).splits["train"]) < set(large.draw(1).splits["train"]) < set(PAIRS)
    assert small.draw(1).splits["train"] != small.draw(2).splits["train"]


def test_a_pair_with_an_empty_side_is_dropped_and_counted(tmp_path):
    write_aligned(tmp_path, "train", [Pair("a", " "), *PAIRS])
    assert (read(tmp_path).dropped, read(tmp_path).splits["train"]) == (1, PAIRS)


def test_a_json_number_stays_as_it_was_written(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"en": 1.50, "de": "null"}')
    assert read(tmp_path).splits["train"] == [Pair("1.50", "null")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.en": b"1\n2\n3\n", "a.de": b"1\n2\n"}, r"a.en has 3 lines and .*a.de has 2"),
        ({"a.en": b"ok\ncaf\xe9\n", "a.de": b"1\n2\n"}, r"a.en, line 2: this is not UTF-8"),
        ({"a.en": b"1\n", "a.fr": b"1\n"}, r"no two files such as train.en and train.de. It has: a.en, a.fr"),
        ({"train.en": b"1\n", "train.de": b"1\n", "test.en": b"1\n"}, r"test.en has no test.de beside it"),
        ({"a.jsonl": b'{"en": "a", "de": "b"}\n{"en": '}, r"a.jsonl, line 2: this is not valid JSON"),
        ({"a.jsonl": b'{"english": "a", "de": "b"}'}, r"unknown field 'en'.*english, de"),
        ({"a.jsonl": b'{"en": ["a"], "de": "b"}'}, r"record 1: 'en' is a list"),
        ({"a.json": b"[]"}, r"holds no records"),
        ({"dev.jsonl": b"{}", "test.jsonl": b"{}"}, r"has no file named train"),
    ],
)
def test_a_bad_corpus_is_refused_with_its_cause(files, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read(tmp_path)


def test_languages_in_every_form_and_columns_that_are_none():
    assert {languages.identify(label).name for label in ("de", "DE", "deu", "ger", "deu_Latn", "de-CH", "german")} == {
        "German"
    }
    assert [languages.identify(label) for label in ("src", "tgt", "text", "summary")] == [None] * 4


def test_the_grammar_is_fixed_disjoint_and_german():
    splits = grammar.generate()
    pairs = [pair for split in splits.values() for pair in split]
    assert len({pair.source for pair in pairs}) == len(pairs) == sum(grammar.SIZES.values())
    assert splits == grammar.generate()
    translations = dict(pairs)
    assert translations["A child finds the dog."] == "Ein Kind findet den Hund."
    assert translations["I know that a man helps the cooks."] == "Ich weiß, dass ein Mann den Köchen hilft."
    assert translations["Sometimes a child hears the small cooks."] == "Manchmal hört ein Kind die kleinen Köche."


def test_flores_is_cut_by_sentence_in_every_language(corpora):
    german, french = (read(corpora / "flores200_dataset", target=target).draw(1) for target in ("de", "fra_Latn"))
    assert sizes(german) == [1607, 201, 201]
    assert [pair.source for pair in german.splits["test"]] == [pair.source for pair in french.splits["test"]]
    assert french.t5_prefix == "translate English to French: "


def test_samsum_needs_nothing_but_its_path(corpora):
    corpus = read_corpus(Data(path=corpora / "samsum"))
    assert (corpus.data.task, corpus.data.source, corpus.dropped) == ("summarization", "dialogue", 1)
    assert sizes(corpus.draw(1)) == [14731, 818, 819]


@pytest.mark.parametrize("form", ["raw", "tok"])
def test_multi30k(corpora, form):
    assert sizes(read(corpora / "multi30k" / form, source="de", target="en").draw(1)) == [29000, 1014, 1000]


def test_files_that_are_passed_over_for_a_cut_are_named(tmp_path, caplog):
    write_aligned(tmp_path, "train")
    write_aligned(tmp_path, "newstest2014")
    read(tmp_path)
    assert "left unread: newstest2014. To use one, set data.splits.test" in caplog.text


def test_half_an_emoji_becomes_the_replacement_character(tmp_path):
    (tmp_path / "a.jsonl").write_text(r'{"en": "hi \ud83d", "de": "\ud83d\ude00"}')
    assert read(tmp_path).splits["train"] == [Pair("hi \ufffd", "😀")]
