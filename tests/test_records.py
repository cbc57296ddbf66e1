"""Chats, nested pairs and lists are read rightly, and whatever is left out or changed is counted."""

import io
import json

import openpyxl
import pyarrow
import pytest
from corpus_files import pairs_in, read, write_files
from pyarrow import feather, parquet

from raybench.corpora import limits
from raybench.corpora.dataset import Pair
from raybench.corpora.store import system_message
from raybench.engine import text_columns
from raybench.errors import BadInput
from raybench.spec.data import Data

ROWS = [("The kettle is hot.", "Der Kessel ist heiß."), ("Shut the gate.", "Schließ das Tor.")]
PAIRS = [Pair(*row) for row in ROWS]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(source, target):
    return [message("user", source), message("assistant", target)]


def workbook(sheets, formats=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cell, number_format in dict(formats).items():
        book.worksheets[0][cell].number_format = number_format
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def facts_of(path, **keys):
    [[part]] = read(path, **keys).readings.values()
    return part.store.facts


SYSTEM = message("system", "Translate into German.")
SHAPES = {
    "messages": [{"messages": [SYSTEM, *exchange(*row)], "source": "web"} for row in ROWS],
    "one chat with two turns": [{"messages": [*exchange(*ROWS[0]), *exchange(*ROWS[1])]}],
    "roles as typed": [{"messages": [message(" User ", s), message("ASSISTANT", t)]} for s, t in ROWS],
    "bare lists of messages": [exchange(*row) for row in ROWS],
    "parts": [{"messages": exchange(*([{"type": "text", "text": text}] for text in row))} for row in ROWS],
    "sharegpt": [{"conversations": [{"from": "human", "value": s}, {"from": "gpt", "value": t}]} for s, t in ROWS],
    "prompt": [{"prompt": s, "completion": f" {t}\n", "text": f"{s} {t}"} for s, t in ROWS],
    "prompt with examples": [
        {"prompt": [*exchange("Yes.", "Ja."), message("user", s)], "completion": [message("assistant", t)]}
        for s, t in ROWS
    ],
    "nested": [{"id": n, "talk": [{"no": 0, "en_sentence": s, "de_sentence": t}]} for n, (s, t) in enumerate(ROWS)],
    "nested with a null": [{"pairs": [None, {"en": s, "de": t}]} for s, t in ROWS],
    "nested twice": [{"id": n, "pages": [{"lines": [{"en": s, "de": t}]}]} for n, (s, t) in enumerate(ROWS)],
    "nested below languages": [{"source": "en", "target": "de", "pairs": [{"src": s, "tgt": t}]} for s, t in ROWS],
    "documents by name": [{f"d{n}": [{"en": s, "de": t}] for n, (s, t) in enumerate(ROWS)}],
    "columns of a split": [{"train": {"en": [s for s, _ in ROWS], "de": [t for _, t in ROWS]}}],
    "words on both sides": [{"source": s.split(), "target": t.split()} for s, t in ROWS],
    "words of the target": [{"source": s, "target": t.split()} for s, t in ROWS],
    "words of each reference": [{"source": s.split(), "references": [t.split()]} for s, t in ROWS],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_pairs(shape, tmp_path):
    write_files(tmp_path, {"a.jsonl": lines(SHAPES[shape]), "b.json": json.dumps(SHAPES[shape], indent=1)})
    assert pairs_in(tmp_path / "a.jsonl") == PAIRS
    if len(SHAPES[shape]) > 1:
        assert pairs_in(tmp_path / "b.json") == PAIRS


@pytest.mark.parametrize("shape", ["messages", "nested", "words on both sides"])
def test_parquet_holds_the_same_shapes(shape, tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(SHAPES[shape]), tmp_path / "a.parquet")
    assert pairs_in(tmp_path) == PAIRS


def test_what_a_chat_loses_is_counted(tmp_path):
    chats = [
        [SYSTEM, *exchange(*ROWS[0]), *exchange(*ROWS[1])],
        [message("user", "Hi."), message("assistant", "Tschüss.", weight=0)],
        exchange([{"type": "image_url", "image_url": {"url": "a.png"}}], "Ein Hund."),
        [message("user", "Time?"), message("assistant", None, tool_calls=[{"id": "a"}]), message("tool", "9")],
        [message("user", "Anyone?")],
    ]
    facts = facts_of(write_files(tmp_path, {"a.jsonl": lines({"messages": chat} for chat in chats)}))
    assert (facts["pairs"], list(facts["left_out"].values())) == (2, [1, 1, 1, 1])
    assert facts["changed"] == {
        "the system message is no part of the source": 2,
        "the chat's earlier turns are no part of the source": 1,
    }
    with pytest.raises(BadInput, match=r"line 1: .* is 'German', and the spec says fr"):
        read(tmp_path, target="fr")


def test_an_unknown_speaker_is_the_reason_even_at_the_start_of_a_chat(tmp_path):
    chats = [exchange(*ROWS[0]), [message("customer", "Hi."), message("assistant", "Hallo.")]]
    facts = facts_of(write_files(tmp_path, {"a.jsonl": lines({"messages": chat} for chat in chats)}))
    assert facts["left_out"] == {"it has a tool's or a third speaker's message": 1}


@pytest.mark.parametrize(
    ("source", "references"),
    [
        ("car", ["Auto", "Wagen"]),
        (["We study ferries.", "They are slow.", "We say why."], ["Fähren sind langsam.", "Über Fähren."]),
        ("The ferry leaves the harbour every morning at seven", ["渡轮每天早上七点离港", "渡船每天七点出发"]),
    ],
)
def test_several_references_stay_references(source, references, tmp_path):
    write_files(tmp_path, {"a.jsonl": lines([{"source": source, "target": references}] * 3)})
    assert list(pairs_in(tmp_path, source=None, target=None)[0].references) == references


def test_a_sentence_for_each_sentence_is_one_text(tmp_path):
    sources, targets = zip(*ROWS, strict=True)
    write_files(tmp_path, {"a.jsonl": lines([{"en": sources, "de": targets}] * 2)})
    assert pairs_in(tmp_path)[0] == Pair(" ".join(sources), " ".join(targets))


@pytest.mark.parametrize("above", [ROWS, ROWS[:1], [("Open", "Öffnen")]])
def test_pairs_above_a_false_header_are_no_title(above, tmp_path):
    write_files(tmp_path, {"a.tsv": tsv([*above, ("Source", "Target"), *ROWS])})
    with pytest.raises(BadInput, match=r"rows above it may be pairs.*data.columns"):
        read(tmp_path)
    assert len(pairs_in(tmp_path, columns="en,de")) == len(above) + 3


@pytest.mark.parametrize(
    "rows", [[ROWS[0], ("English", "German")], [("Take two pills.", "Nimm 2 Pillen."), ("Source", "Target")]]
)
def test_two_sentences_are_never_a_title(rows, tmp_path):
    with pytest.raises(BadInput, match="rows above it may be pairs"):
        read(write_files(tmp_path, {"a.tsv": tsv([*rows, *ROWS])}))


def test_pairs_nested_in_a_pair_are_counted(tmp_path):
    record = {"en": "Notes", "de": "Notizen", "examples": [{"en": s, "de": t} for s, t in ROWS]}
    facts = facts_of(write_files(tmp_path, {"a.jsonl": lines([record] * 2)}))
    assert (facts["pairs"], facts["left_out"]) == (2, {"it is nested in a record that holds a pair itself": 4})


def test_a_json_document_of_columns_may_have_other_keys(tmp_path):
    sources, targets = zip(*ROWS, strict=True)
    document = {"name": "kitchen", "authors": ["Ann"], "en": sources, "de": targets}
    assert pairs_in(write_files(tmp_path, {"a.json": json.dumps(document)})) == PAIRS
    with pytest.raises(BadInput, match="unequal lengths: 2 in 'en' and 1 in 'de'"):
        read(write_files(tmp_path, {"a.json": json.dumps(document | {"de": targets[:1]})}))


def test_a_column_is_found_by_its_canonically_equal_name(tmp_path):
    write_files(tmp_path, {"a.tsv": tsv([("Quelle", "U\u0308bersetzung"), *ROWS])})
    assert pairs_in(tmp_path, source="Quelle", target="\u00dcbersetzung") == PAIRS


def test_a_pair_below_the_header_is_no_second_header(tmp_path):
    write_files(tmp_path, {"a.tsv": tsv([("de", "en"), ("Original", "Output"), ("Tor", "gate")])})
    assert pairs_in(tmp_path) == [Pair("Output", "Original"), Pair("gate", "Tor")]


def test_rows_that_give_no_pair_are_counted_by_their_reason(tmp_path):
    files = {
        "a.tsv": tsv([("Author:", "Ann"), ("en", "de"), ROWS[0], ("en", "de"), ("Lone.", "")]),
        "b.jsonl": lines([{"en": "a", "de": "b\ud83d"}, {"en": "c", "fr": "d"}]),
        "c.xlsx": workbook({"one": [("en", "de"), *ROWS], "two": ROWS * 2}),
    }
    table, records, book = (facts_of(write_files(tmp_path, files) / name) for name in files)
    assert table["left_out"] == {
        "it stands above the header": 1,
        "the row repeats the header": 1,
        "one side is empty": 1,
    }
    assert records["left_out"] == {"it has no field for de": 1}
    assert records["changed"] == {"a broken character became \ufffd": 1}
    assert book["left_out"] == {"the sheet two has no header that names both sides": 4}


def test_formatted_numbers_are_read_as_they_are_shown(tmp_path):
    rows = [("en", "de"), ("a", 0.5), ("b", 0.12345), ("c", 1234.5), ("d", 3)]
    formats = {"B2": "0%", "B3": "0.00%", "B4": "#,##0.00", "B5": '0.00 "€"'}
    write_files(tmp_path, {"a.xlsx": workbook({"one": rows}, formats)})
    assert [pair.target for pair in pairs_in(tmp_path)] == ["50%", "12.35%", "1,234.50", "3"]
    assert facts_of(tmp_path)["changed"] == {"a number was read without its cell's format": 1}


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays([0] * times, [text])


BOMBS = {
    "repeated": lambda: repeated("a" * 10**5, 6000),
    "repeated in one list": lambda: pyarrow.ListArray.from_arrays([0, 6000], repeated("a" * 10**5, 6000)),
    "repeated in a struct": lambda: pyarrow.StructArray.from_arrays([repeated("a" * 10**5, 6000)], ["text"]),
    "one long text": lambda: pyarrow.array(["a" * (limits.LINE + 1)]),
}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_columnar_file_that_unpacks_hugely_is_refused(bomb, name, tmp_path):
    column = BOMBS[bomb]()
    table = pyarrow.table({"en": column, "de": ["b"] * len(column)})
    if name.endswith(".parquet"):
        parquet.write_table(table, tmp_path / name, compression="zstd", store_schema=False)
    else:
        feather.write_feather(table, tmp_path / name, compression="zstd")
    with pytest.raises(BadInput, match=r"limit for one text|unpacks to more than"):
        read(tmp_path)


def test_compressed_arrow_buffers_are_measured_before_they_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED", 10**6)
    feather.write_feather(pyarrow.table({"en": ["a" * 10**7], "de": ["b"]}), tmp_path / "a.arrow", compression="zstd")
    monkeypatch.delattr(pyarrow.ipc, "open_file")
    with pytest.raises(BadInput, match="unpacks to more than 1 MB"):
        read(tmp_path)


OUTPUTS = ["Ja; gut, danke.", "", "output", ""]
SCORED = {
    "a.jsonl": lines({"id": n, "output": text or None} for n, text in enumerate(OUTPUTS)),
    "b.jsonl": lines({"anything": text} for text in OUTPUTS),
    "c.json": json.dumps(OUTPUTS),
    "d.csv": 'output\n"Ja; gut, danke."\n\noutput\n""\n',
    "e.csv": "Run of May\nid,output\n" + "".join(f'{n},"{text}"\n\n' for n, text in enumerate(OUTPUTS)),
    "f.tsv": tsv([("id", "Output"), *(("", text) for text in OUTPUTS)]),
    "g.xlsx": workbook({"one": [("id", "output"), *enumerate(OUTPUTS)]}),
    "h.jsonl": lines({"messages": exchange("Hi.", text)} for text in OUTPUTS),
}


@pytest.mark.parametrize("name", SCORED)
def test_one_column_keeps_its_empty_records(name, tmp_path):
    write_files(tmp_path, {name: SCORED[name]})
    column = text_columns.read(tmp_path / name, text_columns.OUTPUTS, None, None, Data(name="text"), warnings=[])
    assert column.texts == [[text] for text in OUTPUTS]


def test_a_system_message_stays_beside_its_source_and_out_of_the_fingerprint(tmp_path):
    def pairs_with(name, *systems):
        chats = [[message("system", system), *exchange(*row)] for system, row in zip(systems, ROWS, strict=True)]
        return read(write_files(tmp_path / name, {"a.jsonl": lines(chats)})).splits["train"]

    none, one, two = (
        pairs_with("a", "", ""),
        pairs_with("b", "Be brief.", ""),
        pairs_with("c", "Be brief.", "Be brief."),
    )
    assert [system_message(pair.source) for pair in one] == ["Be brief.", ""]
    assert [pairs.usual_system_message() for pairs in (none, one, two)] == ["", "", "Be brief."]
    assert none.fingerprint == one.fingerprint == two.fingerprint
    assert none.system_fingerprint == "" != one.system_fingerprint != two.system_fingerprint
