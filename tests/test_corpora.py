"""Splits, directions, the cache, the warnings, and the real corpora."""

import json
import random

import pytest
from corpus_files import PAIRS, pairs_in, read, sizes, write_aligned, write_files
from helpers import model_and_recipe
from test_formats import zipped

from raybench.corpora import faults, grammar, languages
from raybench.corpora.dataset import Pair
from raybench.corpora.reading import read_corpus
from raybench.errors import BadInput
from raybench.models.contract import Example
from raybench.spec.data import Data


def test_the_fingerprint_depends_on_the_text_alone(tmp_path):
    write_aligned(tmp_path, "whole")
    for name, part in (("part1", PAIRS[:9]), ("part2", PAIRS[9:])):
        write_files(tmp_path, {f"parts/{name}.json": json.dumps([{"en": s, "de": t} for s, t, _ in part])})
    before = read(tmp_path / "whole").draw(1).fingerprint
    assert before == read(tmp_path / "parts", splits={"train": "part*"}).draw(1).fingerprint
    write_aligned(tmp_path, "whole", [*PAIRS[:-1], PAIRS[-1]._replace(target=PAIRS[-1].target.upper())])
    assert before != read(tmp_path / "whole").draw(1).fingerprint


def test_splits_are_found_by_their_usual_names_or_given(tmp_path):
    for name, part in {"train.tok": PAIRS[:30], "dev/a": PAIRS[30:36], "test_2016": PAIRS[36:]}.items():
        write_aligned(tmp_path, name, part)
    assert sizes(read(tmp_path)) == [30, 6, 4]
    write_aligned(tmp_path, "test_2017", PAIRS[38:])
    with pytest.raises(BadInput, match=r"test_2016 and test_2017 could each be test. Choose with data.splits.test"):
        read(tmp_path)
    assert sizes(read(tmp_path, splits={"test": "test_2017"})) == [30, 6, 2]
    assert sizes(read(tmp_path, splits={"test": ["test_2016.en", 2017]})) == [30, 6, 6]


def test_a_column_may_give_the_splits(tmp_path):
    write_files(tmp_path, {"a.csv": "en,de,Data split\ng,h,eval\na,b,train\nc,d,TEST\ne,f,train\n"})
    assert (sizes(read(tmp_path)), read(tmp_path).splits["test"][0]) == ([2, 1, 1], Pair("c", "d"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.en", "a.fr"], r"unknown language 'de'.*en, fr"),
        (["train.en", "train.de", "test.en"], r"has test.en, and no other test file"),
        (["data/train.csv", "test.csv"], r"has data/train.csv, and no other train file"),
        (["train.csv", "test.xls"], r"has test.xls, and no other test file"),
        (["train.de-en.de", "train.de-en.en", "test.de-en.en"], r"has test.de-en.en, and no other"),
        (["train.en-de.en", "train.en-de.de", "train.web.en", "train.web.de"], r"could each be train"),
        (["a-00000-of-00003.parquet", "a-00002-of-00003.parquet"], r"too few or too many shards"),
        (["one.en", "one.de", "two.en", "two.de"], r"several parts, and none is named train.*one, two"),
        (["dev.en", "dev.de", "test.en", "test.de"], r"has no file named train. Set data.splits.train"),
        (["a.en", "a.de"], r"leaves no pairs for train"),
    ],
)
def test_a_layout_that_cant_be_trained_on_is_refused(names, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(write_files(tmp_path, dict.fromkeys(names, "x\n"))).draw(1)


def test_splits_of_several_kinds_share_the_first_ones_columns(tmp_path):
    files = {"train.csv.zip": zipped({"train.csv": "de,en\nJa.,Yes.\n"}), "eval/test.txt": "Nein.\tNo.\n"}
    assert [pairs[0] for pairs in read(write_files(tmp_path, files)).splits.values()] == [
        Pair("Yes.", "Ja."),
        Pair("No.", "Nein."),
    ]


def test_a_name_may_give_the_direction(tmp_path):
    write_aligned(tmp_path, "train")
    assert pairs_in(tmp_path, name="multi30k-en-de", source=None, target=None) == PAIRS
    with pytest.raises(BadInput, match="says de, not en"):
        read(tmp_path, name="multi30k-de-en")
    assert pairs_in(tmp_path, name="MULTI30K-eng-deu", source=None, target=None) == PAIRS
    with pytest.raises(BadInput, match="iwslt2017-fr gives no direction"):
        read_corpus(Data(name="iwslt2017-fr"))


def test_a_renamed_folder_is_not_answered_from_the_cache(tmp_path):
    for folder in ("corpus", "de-en"):
        write_files(tmp_path, {f"{folder}/train.tsv": "".join(f"{one}\t{other}\n" for one, other, _ in PAIRS)})
    assert pairs_in(tmp_path / "corpus")[0] == PAIRS[0]
    with pytest.raises(BadInput, match=r"data\.columns"):  # the name casts a doubt that this text can't settle
        pairs_in(tmp_path / "de-en")


def test_references_are_refused_where_there_are_no_fields(tmp_path):
    write_aligned(tmp_path, "train")
    with pytest.raises(BadInput, match="references: this corpus has no fields"):
        read(tmp_path, references="ref2")


def test_long_pairs_are_left_out_before_a_subset_is_drawn(tmp_path):
    long = [pair._replace(**{side: f"{'very ' * 9}{pair[0]}"}) for pair in PAIRS for side in ("source", "target")]
    for split in ("train", "val", "test"):
        write_aligned(tmp_path, split, long + PAIRS)
    longest = max(len(pair.target) for pair in PAIRS)
    dataset = read(tmp_path, overlap="keep", limit={"characters": longest, "train": 30}).draw(1)
    assert sizes(dataset) == [30, 40, 40] and set(dataset.splits["train"]) < set(PAIRS)
    with pytest.raises(BadInput, match=r"no pairs for train\. Raise data\.limit\.characters"):
        read(tmp_path, overlap="keep", limit={"characters": 5}).draw(1)


def test_files_that_are_passed_over_for_a_cut_are_named(tmp_path, caplog):
    write_aligned(tmp_path, "train")
    write_aligned(tmp_path, "heldout")
    read(tmp_path)
    assert "left unread: heldout. To use one, set data.splits.test" in caplog.text


def test_missing_splits_are_cut_by_seed_and_share_no_source(tmp_path):
    write_aligned(tmp_path, "all", PAIRS + [pair._replace(target="anders") for pair in PAIRS])
    corpus = read(tmp_path)
    dataset = corpus.draw(1)
    assert sizes(dataset) == [64, 8, 8]
    assert sum(len({pair.source for pair in pairs}) for pairs in dataset.splits.values()) == 40
    assert dataset.fingerprint == corpus.draw(1).fingerprint != corpus.draw(2).fingerprint


def test_a_limit_draws_a_fair_subset_by_seed(tmp_path):
    for name in ("train", "dev", "test"):
        write_aligned(tmp_path, name)
    small, large = (read(tmp_path, overlap="keep", limit={"train": most}) for most in (10, 20))
    assert set(small.draw(1).splits["train"]) < set(large.draw(1).splits["train"]) < set(PAIRS)
    drawn = [pair for seed in range(400) for pair in small.draw(seed).splits["train"]]
    assert all(65 < drawn.count(pair) < 135 for pair in PAIRS)  # 100, with a standard deviation of 8.7


@pytest.mark.parametrize("sides", [("en", "de,fr"), ("de,fr", "en"), ("en,de", "de,en")])
def test_a_sentence_is_in_one_split_in_every_direction(sides, tmp_path):
    write_files(tmp_path, {f"a.{code}": "".join(f"{code} {n}\n" for n in range(40)) for code in ("en", "de", "fr")})
    corpus = read(tmp_path, source=sides[0], target=sides[1], limit={"train": 30})
    dataset = corpus.draw(1)
    assert sizes(dataset) == [60, 8, 8]
    held = [{pair.target[3:] for pair in dataset.splits[split]} for split in ("train", "validation", "test")]
    assert list(map(len, held)) == [30, 4, 4] and len(set.union(*held)) == 38
    names = {"en": "English", "de": "German", "fr": "French"}
    for source, target, _ in dataset.splits["test"]:
        prefix, _, text = source.partition(": ")
        assert prefix == f"translate {names[text[:2]]} to {names[target[:2]]}"


def test_a_pair_with_an_empty_side_is_dropped_and_counted(tmp_path):
    write_aligned(tmp_path, "train", [Pair("a", " "), *PAIRS])
    assert (read(tmp_path).left_out, pairs_in(tmp_path)) == ({"one side is empty": 1}, PAIRS)


def test_languages_in_every_form_and_columns_that_are_none():
    labels = ("de", "DE", "deu", "ger", "deu_Latn", "de-CH", "german", "translation.de", "text_de")
    assert {languages.of_field(label).name for label in labels} == {"German"}
    assert [languages.of_field(label) for label in ("src", "tgt", "text", "summary", "doc_id")] == [None] * 5


def test_cached_tokens_are_the_models_own_and_are_made_once(model, monkeypatch):
    overrides = {"model": model | {"max_source_tokens": 9}, "data.limit.train": 4000}
    model_and_data, _ = model_and_recipe(overrides)
    sources, targets, _ = map(list, zip(*model_and_data.dataset.splits["train"], strict=True))
    expected = list(
        map(Example, model_and_data.model.encode_sources(sources), model_and_data.model.encode_targets(targets))
    )
    assert list(model_and_data.examples["train"]) == expected
    shorter, _ = model_and_recipe(overrides | {"model.max_source_tokens": 5})
    assert max(len(example.source) for example in shorter.examples["train"]) == 5
    monkeypatch.delattr("raybench.training.tokens._write")
    assert list(model_and_recipe(overrides)[0].examples["train"]) == expected


def test_pairs_that_leak_are_counted(tmp_path):
    write_aligned(tmp_path, "train", PAIRS[:30])
    write_aligned(tmp_path, "dev", PAIRS[35:])
    write_aligned(tmp_path, "test", [PAIRS[0]._replace(target="anders"), *PAIRS[28:35]])
    [leak] = faults.leaks(read(tmp_path, overlap="keep"))
    assert leak.startswith("2 of the 8 test pairs are also in train, and 1 more have a source")


def test_copied_targets_are_warned_of(tmp_path):
    write_aligned(tmp_path, "a", [Pair(pair.target, pair.target) for pair in PAIRS])
    [copies] = faults.misalignments(read(tmp_path))
    assert "100% of the targets are copies" in copies


def test_a_stray_cell_among_short_sentences_is_no_slip(tmp_path):
    draw = random.Random(0)
    lengths = [draw.randint(25, 55) for _ in range(400)]
    sources = [f"{row:03}".ljust(length, "a") for row, length in enumerate(lengths)]
    targets = ["b" * (length + draw.randint(-9, 9)) for length in lengths]
    targets[350], sources[370] = "#N/A", "?"
    write_aligned(tmp_path, "a", list(map(Pair, sources, targets)))
    assert not list(faults.misalignments(read(tmp_path)))
    write_aligned(tmp_path, "a", list(map(Pair, sources, targets[:200] + targets[201:])))
    [slip] = faults.misalignments(read(tmp_path))
    assert "misaligned from about pair 151" in slip


def test_the_grammar_is_fixed_disjoint_and_german():
    splits = grammar.generate()
    pairs = [pair for split in splits.values() for pair in split]
    assert len({pair.source for pair in pairs}) == len(pairs) == sum(grammar.SIZES.values())
    assert splits == grammar.generate()
    translations = dict(pair[:2] for pair in pairs)
    assert translations["A child finds the dog."] == "Ein Kind findet den Hund."
    assert translations["I know that a man helps the cooks."] == "Ich weiß, dass ein Mann den Köchen hilft."
    assert translations["Sometimes a child hears the small cooks."] == "Manchmal hört ein Kind die kleinen Köche."


@pytest.mark.parametrize(
    ("path", "source", "target", "counts", "dropped"),
    [
        ("flores200_dataset", "en", "deu_Latn,fra,ro,vi", [4 * 2009, 0, 0], 0),
        ("samsum", None, None, [14731, 818, 819], 1),
        ("samsum/corpus.7z", None, None, [14731, 818, 819], 1),
        ("xsum", None, None, [0, 999, 1000], 1),
        ("cnn_dailymail", None, None, [1000, 0, 0], 0),
        ("iwslt2017", "en", "de,fr,ro", [0, 888 + 890 + 914, 8079 + 8597 + 1678], 0),
        ("iwslt15_en_vi", "vi", "en", [0, 1553, 1268], 0),
        ("iwslt15_en_vi/xml", "en", "vi", [0, 768, 1342 + 1435], 0),
        ("wmt_de_en", "de", "en", [9999, 2169, 2999], 1),
        ("multi30k", "de", "en", [29000, 1014, 1000], 0),
        ("multi30k/tok", "en", "de", [29000, 1014, 1000], 0),
        ("scitldr", None, None, [1992, 619, 618], 0),
    ],
)
def test_a_real_corpus_has_its_known_counts_and_looks_aligned(corpora, path, source, target, counts, dropped):
    corpus = read(corpora / path, source=source, target=target)
    assert (sizes(corpus), corpus.left_out.total()) == (counts, dropped)
    assert corpus.data.task == ("translation" if source else "summarization")
    assert not list(faults.misalignments(corpus))
    assert read_corpus(Data(**corpus.data.model_dump())).data == corpus.data  # as a stored spec is read again


def test_flores_is_cut_80_10_10(corpora):
    dataset = read(corpora / "flores200_dataset", target="fra_Latn").draw(1)
    assert (sizes(dataset), dataset.t5_prefix) == ([1607, 201, 201], "translate English to French: ")


@pytest.mark.parametrize(("path", "task"), [("wmt_de_en/newstest2014", "translation"), ("xsum/test.jsonl", None)])
def test_a_slip_of_one_line_is_found(corpora, path, task, tmp_path):
    pairs = pairs_in(corpora / path, **({} if task else {"source": None, "target": None}))[:1000]
    for slip in (0, *random.Random(0).sample(range(850), 3)):
        targets = [pair.target for pair in pairs[:slip] + pairs[slip + 1 :]]
        records = [{"source": pair.source, "target": target} for pair, target in zip(pairs, targets, strict=False)]
        corpus = read(write_files(tmp_path, {"a.json": json.dumps(records)}), source=None, target=None)
        [warning] = faults.misalignments(corpus)
        assert abs(int(warning.split("pair ")[1].split(":")[0]) - slip) <= (120 if task else 260)
