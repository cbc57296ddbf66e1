"""`generate`, `evaluate` and `score`, as commands and as functions."""

import csv
import io
import json

import pandas as pd
import pytest
import sacrebleu
from helpers import TINY, command

import raybench
from raybench.corpora.store import system_message
from raybench.models.families.lstm.model import LstmSeq2Seq

TEXTS = [
    "The dog sees a cat.\r\nA man sleeps.\r\nThe cat runs.",
    "",
    'The "old" woman, a child; the bird.',
    "A dog runs.",
]
RECORDS = [{"id": f"d{number}", "dialogue": text, "summary": "none"} for number, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    changes = {"train": {"steps": 60, "batch_size": 8, "evals": 1}, "optimizers.adam.fixed.lr": 0.05}
    changes |= {"resources.threads": 1, "generate.method": "sample"}  # so that each source has an output of its own
    return raybench.train(TINY, tmp_path_factory.mktemp("using") / "model", overrides=changes, progress=False)


@pytest.fixture(scope="module")
def expected(trained):
    outputs = raybench.generate(trained, TEXTS)
    assert len(set(outputs)) == 4 and outputs[1] == ""
    return outputs


def as_table(delimiter):
    table = io.StringIO()
    writer = csv.DictWriter(table, RECORDS[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(RECORDS)
    return table.getvalue()


def answered(text):
    said = {"system": "Translate.", "user": text, "assistant": "Nein."}
    return [{"role": role, "content": content} for role, content in said.items()]


FILES = {
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "a.json": json.dumps(RECORDS, indent=2),
    "texts.json": json.dumps(TEXTS, indent=2),
    "a.csv": as_table(","),
    "semicolons.csv": as_table(";"),
    "titled.csv": "Chats of May,,\r\n,,\r\n" + as_table(","),
    "a.tsv": as_table("\t"),
    "unusual.jsonl": "\n".join(json.dumps({"id": one["id"], "chat": one["dialogue"]}) for one in RECORDS),
    "languages.jsonl": "\n".join(json.dumps({"translation": {"de": "x", "en": text}}) for text in TEXTS),
    "chats.jsonl": "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in TEXTS),
    "answered.jsonl": "\n".join(json.dumps({"source": "wiki", "messages": answered(text)}) for text in TEXTS),
    "indexed.csv": pd.DataFrame({"dialogue": TEXTS}).to_csv(),
    "unusual.csv": pd.DataFrame({"chat": TEXTS}).rename_axis("id").to_csv(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_record_gets_one_output_from_a_file_or_standard_input(trained, expected, name, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(FILES[name].encode())
    monkeypatch.setattr("sys.stdin", io.StringIO(FILES[name]))
    assert raybench.generate(trained, tmp_path / name) == expected
    assert command("generate", trained.path).out.splitlines() == expected


def test_a_chats_system_message_reaches_the_model_as_in_training(trained, tmp_path, monkeypatch):
    messages = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": " A dog runs."}]
    messages.append({"role": "assistant", "content": "Ein Hund rennt."})
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    seen, encode = [], LstmSeq2Seq.encode_sources
    monkeypatch.setattr(LstmSeq2Seq, "encode_sources", lambda model, texts: seen.extend(texts) or encode(model, texts))
    raybench.generate(trained, tmp_path / "chats.jsonl")
    assert [(text, system_message(text)) for text in seen] == [("A dog runs.", "Be brief.")]


def test_json_output_has_each_id_and_a_field_can_be_named(trained, expected, tmp_path):
    pd.DataFrame(RECORDS).rename(columns={"dialogue": "chat"}).to_parquet(tmp_path / "a.parquet")
    assert "Give --field with one of: chat, summary" in command("generate", trained.path, tmp_path / "a.parquet").err
    outcome = command("generate", trained.path, tmp_path / "a.parquet", "--field", "chat", "--json")
    assert "empty or missing in record 2" in outcome.err
    assert list(map(json.loads, outcome.out.splitlines())) == [
        {"id": record["id"], "source": record["dialogue"], "output": output}
        for record, output in zip(RECORDS, expected, strict=True)
    ]


@pytest.mark.parametrize("first", ["Text, please", "Source,", '{"a": 1} is an object.', '["Hello" she said]', "[1]"])
def test_plain_lines_stay_lines_however_the_first_begins(trained, first, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{first}\n\nA dog runs.\n"))
    assert command("generate", trained.path).out.splitlines() == raybench.generate(trained, [first, "", "A dog runs."])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"turns": [{"text": "Hi."}, {"text": "Bye."}]}\n' * 2, "standard input, line 1: this record has a list of 2"),
        ('{"text": "Hi."}\n{"text": "Bye.\n', "standard input, line 2: this is not valid JSON"),
        ('[\n{"text": "Hi."},\n]\n', "standard input, line 3: this is not valid JSON"),
        ('{"source": "wiki", "text": "Hi."}\n', "Give --field with one of: source, text"),
        ('{"source": "ted", "translation": {"en": "Hi.", "de": "Hallo."}}', "one of: source, translation.en"),
        ('dialogue\n"Mia: Hi.\nTom: Bye."\n', "standard input looks like a table of one column"),
    ],
)
def test_records_that_cant_be_matched_with_outputs_are_refused(trained, text, message, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    outcome = command("generate", trained.path)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


@pytest.mark.parametrize("texts", ["A dog.", {"a": "A dog."}, pd.DataFrame({"text": ["A dog."]}), ["A dog.", None]])
def test_what_is_not_a_list_of_texts_is_refused(trained, texts):
    with pytest.raises(raybench.BadInput, match=r"^texts"):
        raybench.generate(trained, texts)


def test_evaluate_equals_its_command_and_generating_and_then_scoring(trained):
    scores = raybench.evaluate(trained, "synthetic-en-de", metrics=["chrf", "ter"], overrides={"data.limit.test": 20})
    flags = "--data", "synthetic-en-de", "--metrics", "chrf,ter", "--set", "data.limit.test=20", "--json"
    assert scores == json.loads(command("evaluate", trained.path, *flags).out) and scores["chrf"] > 0
    outputs = raybench.generate(trained, (pair.source for pair in scores.outputs))
    again = raybench.score(outputs, [pair.references for pair in scores.outputs], metrics="chrf,ter", target="de")
    assert (again, again.signatures) == (scores, scores.signatures)


def test_score_equals_sacrebleu_and_its_command(tmp_path):
    outputs = ["the cat sat on the mat today", "", "a dog barked at the moon all night"]
    sets = [["the cat sat on a mat today", "it rained", "a dog barked at the moon"], ["a cat sat", "rain", "all night"]]
    assert raybench.score(outputs, zip(*sets, strict=True)) == {
        "bleu": sacrebleu.corpus_bleu(outputs, sets).score,
        "chrf": sacrebleu.corpus_chrf(outputs, sets).score,
    }
    for name, lines in {"out.txt": outputs, "ref.txt": sets[0]}.items():
        (tmp_path / name).write_text("\n".join(lines))
    printed = json.loads(command("score", "--hyp", tmp_path / "out.txt", "--ref", tmp_path / "ref.txt", "--json").out)
    assert (
        raybench.score(pd.Series(outputs), sets[0])
        == raybench.score(tmp_path / "out.txt", tmp_path / "ref.txt")
        == printed
    )
    with pytest.raises(raybench.BadInput, match=r"3 outputs and 2 references.*zip"):
        raybench.score(outputs, sets)
