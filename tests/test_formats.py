"""Every kind of file, as people save it, gives the same pairs or a message."""

import bz2
import csv
import datetime
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from xml.sax.saxutils import escape

import openpyxl
import pandas
import py7zr
import pyarrow
import pytest
from corpus_files import pairs_in, read, sizes, write_aligned, write_files
from hypothesis import given
from hypothesis import strategies as st

from raybench.corpora import limits
from raybench.corpora.dataset import Pair
from raybench.errors import BadInput

PAIRS = [
    Pair("Good morning, Mr. Müller; sit down.", "Guten Morgen, Herr Müller; setzen Sie sich."),
    Pair('"No," he said.', "„Nein“, sagte er."),
    Pair("NA", "null"),
    Pair("007", "1.50"),
    Pair('A 5" nail & a <b>.', "Ein Nagel für 5 €."),
]
ROWS = [pair[:2] for pair in PAIRS]
RECORDS = [{"en": source, "de": target} for source, target in ROWS]
FRAME = pandas.DataFrame(RECORDS)


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def raw(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(files, **attributes):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            for key, value in ({"size": len(content.encode())} | attributes).items():
                setattr(info, key, value)
            archive.addfile(info, io.BytesIO(content.encode()))
    return file.getvalue()


def tmx(rows, doctype='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    unit = '<tu><tuv xml:lang="DE-de"><seg>{1}</seg></tuv><tuv xml:lang="en"><seg><ph>&lt;br></ph>{0}</seg></tuv></tu>'
    units = "".join(unit.format(*row) for row in rows)
    return f'<?xml version="1.0"?>{doctype}<tmx><header/><body>{units}</body></tmx>'


def iwslt(lines, first=1):
    segments = "".join(f'<seg id="{n}"> {line} </seg>\n' for n, line in enumerate(lines, first))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<mteval><doc docid="1"><title>Q&A</title>{segments}</doc></mteval>'


CSV = table([("en", "de"), *ROWS])
LINES = "\n".join(map(json.dumps, RECORDS))
SIDES = dict(zip(("en", "de"), zip(*ROWS, strict=True), strict=True))
SAVED = {
    "csv": {"a.csv": CSV},
    "bom": {"a.csv": CSV.encode("utf-8-sig")},
    "utf-16": {"a.csv": CSV.encode("utf-16")},
    "windows-1252": {"a.csv": CSV.encode("cp1252")},
    "semicolons": {"a.CSV": "sep=;\n" + table([("EN", "De"), *ROWS], delimiter=";")},
    "title and gaps": {
        "a.csv": "Export of May,\n\n"
        + table([("id", "German", "English text", "")] + [(1, t, s) for s, t in ROWS] + [("", "", "")])
    },
    "joined": {"a.csv": table([("en", "de"), *ROWS[:2], ("en", "de"), *ROWS[2:]])},
    "usual names": {"a.csv": table([("Source", "Target"), *ROWS])},
    "csv without header": {"a.csv": table(ROWS)},
    "semicolons named txt": {"a.txt": table(ROWS, delimiter=";")},
    "named for languages": {"eng-deu.txt": raw(ROWS), "_about.txt": "Sentences."},
    "three bars": {"a.txt": "".join(" ||| ".join(row) + "\n" for row in ROWS)},
    "title with languages": {"a.csv": "English,German\n" + table([("de", "en"), *(row[::-1] for row in ROWS)])},
    "other columns": {"a.csv": table([("en_len", "de_len", "mt", "source", "target"), *((1, 2, 3, *r) for r in ROWS)])},
    "sgml": {
        f"news-{role}.{side}.sgm": '<set>\n<doc sysid="ref" docid="a">\n'
        + "".join(f'<seg id="{n}">{line}</seg>\n' for n, line in enumerate(SIDES[side]))
        for role, side in (("src", "en"), ("ref", "de"))
    },
    "language tags": {"a.csv": table([("src_lang", "tgt_lang", "src", "tgt"), *(("en", "de", *r) for r in ROWS)])},
    "raw tsv": {"a.tsv": raw([("eng_Latn", "deu_Latn"), *ROWS])},
    "quoted tsv": {"a.tsv": table([("en", "de"), *ROWS], delimiter="\t")},
    "tsv named txt": {"a.txt": raw(ROWS), "README.txt": "A\tnote."},
    "gzip": {"a.csv.gz": gzip.compress(CSV.encode())},
    "bzip2": {"a.jsonl.bz2": bz2.compress(LINES.encode())},
    "zstandard": {"a.csv.zst": pyarrow.compress(CSV.encode(), "zstd", asbytes=True)},
    "gzip without its suffix": {"a.csv": gzip.compress(CSV.encode())},
    "zip from windows": {"a.zip": zipped({"data\\a.csv": CSV, "data\\README.txt": "A\tnote."})},
    "zip": {"a.zip": zipped({"data/a.csv": CSV, "__MACOSX/data/._a.csv": "\0"})},
    "tar": {"a.tar.gz": tarred({f"./x/a.{side}": "\n".join(lines) for side, lines in SIDES.items()})},
    "json": {"a.json": json.dumps(RECORDS, indent=2)},
    "lines named json": {"a.json": LINES},
    "nested": {"a.jsonl": "\r\n\r\n".join(json.dumps({"translation": record}) for record in RECORDS)},
    "mixed case": {"a.jsonl": LINES.replace('"en"', '"EN"', 1)},
    "wrapped": {"a.json": json.dumps({"version": 1, "data": RECORDS})},
    "as jq prints": {"a.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS)},
    **{f"pandas {how}": {"a.json": FRAME.to_json(orient=how)} for how in ("columns", "index", "split", "values")},
    "parquet": {
        f"data/train-0000{n}-of-00002.parquet": part.to_parquet() for n, part in enumerate((FRAME[:2], FRAME[2:]))
    },
    "xlsx": {
        "a.xlsx": workbook(
            notes=[("Written", "in May")], pairs=[("A title",), (), (None, "en", "de"), *((None, *row) for row in ROWS)]
        )
    },
    "tmx": {"a.tmx": tmx(map(escape, row) for row in ROWS).encode("utf-16")},
    "iwslt xml": {f"IWSLT17.TED.dev2010.en-de.{side}.xml": iwslt(map(escape, lines)) for side, lines in SIDES.items()},
    "train.tags": {
        f"train.tags.en-de.{side}": "\n".join(["<url>x</url>", " <title>A</title>", *lines])
        for side, lines in SIDES.items()
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_however_it_was_saved(form, tmp_path):
    write_files(tmp_path, SAVED[form])
    assert pairs_in(tmp_path) == PAIRS
    if form != "parquet":  # one shard is a corpus of its own
        assert pairs_in(tmp_path / next(iter(SAVED[form]))) == PAIRS


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a", {"newline": "\r\n"}),
        ("a", {"newline": "\r"}),
        ("a", {"encoding": "utf-8-sig"}),
        ("a", {"encoding": "utf-16"}),
        ("a", {"encoding": "cp1252"}),
        ("a", {"sides": ("eng", "deu_Latn")}),
        ("a.de-en.{}", {}),
        ("a_{}.txt", {"sides": ("EN", "DE")}),
        ("{}.txt", {"sides": ("English", "German")}),
        ("{}/a.txt", {}),
        ("{}-a.txt", {"sides": ("src", "tgt")}),
    ],
)
def test_aligned_files_however_they_were_saved(name, form, tmp_path):
    write_aligned(tmp_path, name, PAIRS, **form)
    assert pairs_in(tmp_path) == PAIRS


def test_7z_and_a_datasets_folder(tmp_path):
    import datasets

    with py7zr.SevenZipFile(tmp_path / "a.7z", "w") as archive:
        archive.writestr(CSV, "a.csv")
    nested = datasets.Dataset.from_list([{"translation": record} for record in RECORDS])
    datasets.DatasetDict(train=nested, test=nested.select([0])).save_to_disk(tmp_path / "saved")
    assert pairs_in(tmp_path / "a.7z") == list(read(tmp_path / "saved").splits["train"]) == PAIRS
    assert sizes(read(tmp_path / "saved")) == [5, 0, 1]


def texts(without):
    awkward = st.sampled_from(list('",;|\t\n\r\u2028\x85\x0c\\ ')).filter(lambda one: one not in without)
    any_other = st.characters(exclude_characters="\n\t\0", exclude_categories=["Cs"])
    return st.text(awkward | any_other, max_size=8).filter(lambda text: "\r\n" not in text).map("x{}x".format)


def lists_of_pairs(without):
    return st.lists(st.builds(Pair, texts(without), texts(without), st.just(())), min_size=1, max_size=5)


@given(lists_of_pairs(without="\n\t"))
def test_no_character_shifts_a_line(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("any")
    write_aligned(folder, "a", pairs)
    write_files(folder, {"b.tsv": raw([("en", "de"), *(pair[:2] for pair in pairs)])})
    assert pairs_in(folder / "a") == pairs_in(folder / "b.tsv") == pairs


@given(lists_of_pairs(without=""), st.sampled_from(",;|"))
def test_what_the_csv_and_json_modules_write_is_read_back(tmp_path_factory, pairs, separator):
    rows = [pair[:2] for pair in pairs]
    lines = "\n".join(json.dumps({"en": source, "de": target}, ensure_ascii=False) for source, target in rows)
    files = {"a.csv": table([("en", "de"), *rows], delimiter=separator), "b.jsonl": lines}
    folder = write_files(tmp_path_factory.mktemp("any"), files)
    assert pairs_in(folder / "a.csv") == pairs_in(folder / "b.jsonl") == pairs


def test_quote_marks_in_a_tsv_swallow_no_rows(tmp_path):
    rows = [
        ('"It began', "Es begann"),
        ("and went on", "und ging weiter"),
        ('and ended."', "und endete."),
        ('"Yes."', "Ja."),
    ]
    assert pairs_in(write_files(tmp_path, {"a.tsv": raw([("en", "de"), *rows])})) == [Pair(*row) for row in rows]


def test_a_quoted_tsv_may_hold_tabs_and_line_breaks(tmp_path):
    row = ("Ann:\thi\nBob: hello\nAnn: bye", "They greet.")
    assert pairs_in(write_files(tmp_path, {"a.tsv": table([("en", "de"), row], delimiter="\t")})) == [Pair(*row)]


def test_indonesian_is_not_the_rows_id(tmp_path):
    write_files(tmp_path, {"a.jsonl": '{"id": "7", "translation": {"en": "Yes.", "id": "Ya."}}'})
    assert pairs_in(tmp_path, target="id") == [Pair("Yes.", "Ya.")]


def test_lists_are_sentences_or_references(tmp_path):
    record = {"source": ["One.", "Two."], "target": ["A.", "B."], "second": "C.", "n": 1.50}
    write_files(tmp_path, {"a.jsonl": json.dumps(record) + "\n" + r'{"source": 1.50, "target": "hi \ud83d"}'})
    assert pairs_in(tmp_path, references="second") == [Pair("One. Two.", "A.", ("B.", "C.")), Pair("1.50", "hi \ufffd")]
    assert pairs_in(tmp_path, target_lists="sentences")[0] == Pair("One. Two.", "A. B.")


def test_named_columns_and_a_named_encoding(tmp_path):
    write_files(tmp_path, {"a.tsv": "Żółw był mały.\tThe turtle was small.\tCC-BY\n".encode("cp1250")})
    with pytest.raises(BadInput, match=r"line 1: this is not UTF-8.*data.encoding"):
        read(tmp_path, source=None, target=None)
    found = pairs_in(tmp_path, target="pl", columns="pl,en,licence", encoding="windows-1250")
    assert found == [Pair("The turtle was small.", "Żółw był mały.")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Die Größe lässt sich ändern.", "cp850"),
        ("Die Größe lässt sich ändern.", "mac_roman"),
        ("Řeka teče přes město a my jdeme na oběd.", "cp1250"),
        ("Река течёт через город.", "cp1251"),
        ("川は町を流れています。", "shift_jis"),
    ],
)
def test_another_code_page_is_never_read_as_windows_1252(text, encoding, tmp_path):
    write_files(tmp_path, {"a.csv": f"source,target\nSome text.,{text}\n".encode(encoding)})
    with pytest.raises(BadInput, match="line 2: this is not UTF-8"):
        read(tmp_path, source=None, target=None)
    assert pairs_in(tmp_path, source=None, target=None, encoding=encoding) == [Pair("Some text.", text)]


def test_windows_1252_is_found_after_megabytes_of_ascii_and_warned_of(tmp_path, caplog):
    pairs = [Pair("word " * 50_000 + "end", "Wort " * 50_000 + "Ende")] * 5 + PAIRS[:1]
    write_aligned(tmp_path, "a", pairs, encoding="cp1252")
    assert pairs_in(tmp_path) == pairs
    assert "a.de is not UTF-8, and was read as Windows-1252" in caplog.text


def test_a_named_encoding_does_not_garble_the_files_in_utf_8(tmp_path, caplog):
    write_files(tmp_path, {"a.en": "The café is “open”.", "a.pl": "Żółw był mały.".encode("cp1250")})
    assert pairs_in(tmp_path, target="pl", encoding="windows-1250") == [Pair("The café is “open”.", "Żółw był mały.")]
    assert "a.en is valid UTF-8" in caplog.text


def test_the_makers_layouts_of_cnn_dailymail_and_xsum(tmp_path):
    story = "A cat sat\n\nIt purred.\n\n@highlight\n\nCat sits\n\n@highlight\n\nIt purrs"
    summary = "[SN]URL[SN]\nu\n\n[SN]FIRST-SENTENCE[SN]\nA cat sat.\n\n[SN]RESTBODY[SN]\nIt came.\nIt sat.\n"
    files = {f"cnn/cnn/stories/{hashlib.sha1(url).hexdigest()}.story": story for url in (b"u1", b"u2", b"u3")}
    files |= {"cnn/url_lists/all_train.txt": "u1\nu2\n", "cnn/url_lists/all_test.txt": "u3\n"}
    files |= {f"xsum/bbc-summary-data/{number}.summary": summary for number in (1, 2)}
    files |= {"xsum/XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json": '{"train": ["1"], "validation": ["2"], "test": []}'}
    cnn, xsum = (read(write_files(tmp_path, files) / name, source=None, target=None) for name in ("cnn", "xsum"))
    assert (sizes(cnn), cnn.splits["test"][0]) == ([2, 0, 1], Pair("A cat sat . It purred.", "Cat sits .\nIt purrs ."))
    assert (sizes(xsum), xsum.splits["train"][0]) == ([1, 1, 0], Pair("It came.\nIt sat.", "A cat sat."))


ENTITIES = '<!DOCTYPE x [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]>'
ZIPPED_LINK = zipfile.ZipInfo("a.csv")
ZIPPED_LINK.external_attr = 0o120777 << 16
REFUSED = {
    r"a.en has 3 lines and .*a.de has 2": {"a.en": "1\n2\n3\n", "a.de": "1\n2\n"},
    r"a.en, line 2: this is not UTF-8": {"a.en": "ü\n".encode() + b"caf\xe9\n", "a.de": "1\n2\n"},
    r"NUL bytes": {"a.csv": CSV.encode("utf-16-le")},
    r"a.csv, line 3: the quoting is broken": {"a.csv": 'en,de\na,b\n"c,d\ne,f\n'},
    r"a.csv, line 2: the quoting is broken": {"a.csv": 'en,de\n"a,b\nc,"d"\n'},
    r"a.csv, line 3: this row has 3 fields": {"a.csv": "en,de\na,b\nYes, sir,Ja\n"},
    r"a.tsv, line 3: this row has 1 fields": {"a.tsv": "en\tde\na\tb\nc\n"},
    r"two columns called 'en'": {"a.csv": "en,de,en\na,b,c\n"},
    r"no column 'en'.*two of: Frage, Antwort": {"a.csv": "Frage,Antwort\nWie geht es?,Gut.\n"},
    r"two of: The sentence in English, ": {"a.csv": "The sentence in English,Its translation into German\na.,b.\n"},
    r"is named for de-fr, and the spec says en and de": {"a.de-fr.tsv": "Ja.\tOui.\n"},
    r"line 3: tgt_lang is 'fr'": {"a.csv": "source,target,tgt_lang\na,b,de\nc,d,fr\n"},
    r"first row is: Nr. \| Text \| Wie es heißt. If that is the header, set data.source": {
        "a.csv": "Nr.;Text;Wie es heißt\n1;Go now, please, and hurry.;Geh jetzt.\n"
    },
    r"has 3 columns, and no header": {"a.tsv": "Go now.\tGeh jetzt.\tCC-BY\n"},
    r"which field is the source\? .* text_en, en_source": {"a.csv": "text_en,en_source,de\na,b,c\n"},
    r"a.jsonl, line 2: this is not valid JSON": {"a.jsonl": '{"en": "a", "de": "b"}\n{"en": '},
    r"unknown field 'en'.*fr, de": {"a.jsonl": '{"fr": "a", "de": "b"}'},
    r"record 1: 'en' holds True": {"a.json": '[{"en": true, "de": "b"}]'},
    r"is a web page": {"a.en.html": "<p>\nYes.\n</p>", "a.de.html": "<p>\nJa.\n</p>"},
    r"holds no records": {"a.json": "[]"},
    r"row 2: 'de' holds the date": {"a.xlsx": workbook(a=[("en", "de"), ("1 May", datetime.date(2020, 5, 1))])},
    r"can't be read as a workbook": {"a.xlsx": CSV},
    r"a.parquet can't be read": {"a.parquet": FRAME.to_parquet()[:-9]},
    r"a.csv.gz can't be read": {"a.csv.gz": gzip.compress(CSV.encode())[:-20]},
    r"a.zip can't be unpacked": {"a.zip": CSV},
    r"segment 1 of document 1 is in only one": {"a.en.xml": iwslt("ab"), "a.de.xml": iwslt("ab", first=2)},
    r"part at line 1, which is a tag": {"a.tags.en": "<url>x</url>\na\n", "a.tags.de": "b\nc\n"},
    r"a.tmx declares XML entities": {"a.tmx": tmx([("&b;", "b")], ENTITIES)},
    r"a.en.xml declares XML entities": {"a.en.xml": f"{ENTITIES}<x><seg>&b;</seg></x>", "a.de.xml": iwslt("a")},
    r"a.zip would write '../a.csv' outside": {"a.zip": zipped({"../a.csv": CSV})},
    r"a.tgz would write 'x/../../a.csv' outside": {"a.tgz": tarred({"x/../../a.csv": CSV})},
    r"a.zip holds 'a.csv', which is a link": {"a.zip": zipped({ZIPPED_LINK: "../b.csv"})},
    r"a.tgz would write '/a.csv' outside": {"a.tgz": tarred({"/a.csv": CSV})},
    r"which is a link": {"a.tgz": tarred({"a.csv": ""}, type=tarfile.SYMTYPE, linkname="../b.csv")},
    r"a.en, line 2: this line has over 10,000,000": {"a.en": "a\n" + "b" * (limits.LINE + 2**20), "a.de": "a\nb\n"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(write_files(tmp_path, REFUSED[message]))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.tmx.gz", "a.zip", "a.xlsx", "a.tgz"])
def test_a_file_that_unpacks_without_bound_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNPACKED", 10**6)
    blank = "\n" * 5 * 10**6
    pack = {"gz": lambda files: gzip.compress(blank.encode()), "tgz": tarred}.get(name.rpartition(".")[2], zipped)
    with pytest.raises(BadInput, match="unpacks to more than 1 MB"):
        read(write_files(tmp_path, {name: pack({"a.csv": blank})}))
