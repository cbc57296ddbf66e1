"""The files that `raybench score` reads."""

import csv
import gzip
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sacrebleu
from helpers import command, run_in_process

OUTPUTS = ['Der Zug hält, sagt sie, "gleich" in Ulm.', "", "Wir kaufen morgen ein neues Zelt.", ""]
REFERENCES = ['Der Zug hält "gleich" in Ulm, sagt sie.', "Es regnet.", "Morgen kaufen wir ein neues Zelt.", "Gut."]
SOURCES = ["The train is about to stop in Ulm.", "It is raining.", "Tomorrow we'll buy a new tent.", "Good."]


def expected(outputs=OUTPUTS, *references):
    references = references or [REFERENCES]
    bleu, chrf = sacrebleu.corpus_bleu(outputs, references), sacrebleu.corpus_chrf(outputs, references)
    return {"bleu": bleu.score, "chrf": chrf.score}


def scores(hyp, ref, *more):
    outcome = command("score", "--hyp", hyp, "--ref", ref, *more, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def refusal(hyp, ref, *more):
    outcome = command("score", "--hyp", hyp, "--ref", ref, *more)
    assert (outcome.status, outcome.out) == (2, "")
    return outcome.err


def lines(path, texts):
    path.write_text("".join(f"{text}\n" for text in texts), "utf-8")
    return path


def table(path, **columns):
    rows = list(zip(*columns.values(), strict=True))
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t").writerows([list(columns), *rows])
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in [list(columns), *rows]:
            workbook.active.append(row)
        workbook.save(path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    else:
        lines(path, map(json.dumps, records))
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "json", "csv", "tsv", "parquet", "xlsx", "txt"])
def test_a_table_scores_as_its_texts_do(suffix, tmp_path):
    hyp = table(tmp_path / f"hyp.{suffix}", prediction=OUTPUTS)
    ref = table(tmp_path / f"ref.{suffix}", source=SOURCES, reference=REFERENCES)
    both = table(tmp_path / f"both.{suffix}", id=[1, 2, 3, 4], src=SOURCES, Hypothesis=OUTPUTS, Target=REFERENCES)
    assert scores(hyp, ref) == scores(both, both) == expected()
    assert scores(lines(tmp_path / "hyp.de", OUTPUTS), ref) == expected()


def test_json_in_other_shapes(tmp_path):
    ref = lines(tmp_path / "ref.de", REFERENCES)
    (tmp_path / "list.json").write_text(json.dumps(OUTPUTS))
    chats = [[{"role": "user", "content": "Go."}, {"role": "assistant", "content": text}] for text in OUTPUTS]
    for hyp in (
        tmp_path / "list.json",
        lines(tmp_path / "bare.jsonl", map(json.dumps, OUTPUTS)),
        table(tmp_path / "null.jsonl", output=[text or None for text in OUTPUTS]),
        table(tmp_path / "words.jsonl", pred=[text.split() for text in OUTPUTS]),
        table(tmp_path / "own.jsonl", id=[1, 2, 3, 4], source=SOURCES, mine=OUTPUTS),
        table(tmp_path / "chat.jsonl", messages=chats),
        table(tmp_path / "nested.jsonl", translation=[{"en": "Go.", "de": text} for text in OUTPUTS]),
    ):
        assert scores(hyp, ref) == expected(), hyp.name


def test_several_references_in_a_list_or_in_fields(tmp_path):
    others = [OUTPUTS[0], "Regen.", "Wir kaufen ein Zelt.", "Schön."]
    listed = table(tmp_path / "a.jsonl", output=OUTPUTS, references=list(zip(REFERENCES, others, strict=True)))
    apart = table(tmp_path / "b.csv", mine=OUTPUTS, one=REFERENCES, two=others)
    fields = "--hyp-field", "mine", "--ref-field", "one", "--ref-field", "two"
    assert scores(listed, listed) == scores(apart, apart, *fields) == expected(OUTPUTS, REFERENCES, others)


def test_records_in_another_order_are_matched_by_their_ids(tmp_path):
    hyp = table(tmp_path / "hyp.jsonl", id=[4, 3, 2, 1], prediction=OUTPUTS[::-1])
    assert scores(hyp, table(tmp_path / "ref.csv", id=[1, 2, 3, 4], reference=REFERENCES)) == expected()


def test_other_ids_are_matched_by_position_only_if_their_order_agrees(tmp_path):
    references = table(tmp_path / "ref.jsonl", id=[0, 1, 2, 3], target=REFERENCES)
    assert scores(table(tmp_path / "a.jsonl", id=[1, 2, 3, 4], output=OUTPUTS), references) == expected()
    reversed_outputs = table(tmp_path / "b.jsonl", id=[4, 3, 2, 1], output=OUTPUTS[::-1])
    assert "share only 3 of their ids" in refusal(reversed_outputs, references)


@pytest.mark.parametrize(("suffix", "message"), [("sgm", "markup would be scored"), ("srt", "holds subtitles")])
def test_markup_and_time_codes_are_not_scored_as_words(suffix, message, tmp_path):
    assert message in refusal(lines(tmp_path / f"hyp.{suffix}", OUTPUTS), lines(tmp_path / f"ref.{suffix}", REFERENCES))


def test_a_chat_that_cant_be_scored_is_counted(tmp_path):
    chats = [[{"role": "user", "content": "Yes?"}, {"role": role, "content": "Ja?"}] for role in ("assistant", "tool")]
    outputs = table(tmp_path / "hyp.jsonl", messages=chats)
    outcome = command("score", "--hyp", outputs, "--ref", lines(tmp_path / "ref.de", ["Ja?"]))
    assert outcome.status == 0 and "left out because it has a tool's or a third speaker's message: 1" in outcome.err


def test_the_language_comes_from_a_tables_name_or_field(tmp_path):
    hyp = lines(tmp_path / "hyp", ["KIR"])
    for ref in table(tmp_path / "ref.tr.jsonl", reference=["kir"]), table(tmp_path / "ref.jsonl", tr=["kir"]):
        assert scores(hyp, ref, "--metrics", "rouge1") == {"rouge1": 0}


def test_a_finals_outputs_score_as_the_final_did(tmp_path):
    results = run_in_process(tmp_path, {"modes": "default", "metrics": ["bleu", "chrf"], "train.evals": 1})
    final = results.final_of(results.searches[-1])
    kept = results.folder.outputs / f"{final.key}.jsonl"
    assert scores(kept, kept) == {name: final.test[name] for name in ("bleu", "chrf")} and final.test["chrf"] > 0


@pytest.mark.parametrize(
    "texts",
    [
        ["Name\tWert der ersten Zeile", "Ja, nein, vielleicht\tso ist es"],
        ["output, reference", "rot, grün und blau"],
        ['{"stadt": "Ulm", "tage": 3}', '{"stadt": "Kiel", "tage": 1}'],
        ["{name} hat dir geschrieben", '"So", sagte er'],
    ],
)
def test_plain_text_stays_plain_text(texts, tmp_path):
    outputs = [texts[0], f"{texts[1]} "[1:]]
    assert scores(lines(tmp_path / "hyp.txt", outputs), lines(tmp_path / "ref.txt", texts)) == expected(outputs, texts)


@pytest.mark.parametrize(
    ("columns", "more", "message"),
    [
        ({"small": OUTPUTS, "large": OUTPUTS}, [], "holds the outputs? Give --hyp-field with one of: small, large."),
        ({"prediction": OUTPUTS, "hypothesis": OUTPUTS}, [], "one of: prediction, hypothesis."),
        ({"source": SOURCES}, [], "Give --hyp-field"),
        ({"small": OUTPUTS}, ["--hyp-field", "smal"], "Did you mean 'small'?"),
        ({"output": OUTPUTS[:3]}, [], "has 3 records and"),
        ({"output": [REFERENCES] * 4}, [], "line 1: 'output' holds 4 texts"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(columns, more, message, tmp_path):
    assert message in refusal(table(tmp_path / "hyp.jsonl", **columns), lines(tmp_path / "ref", REFERENCES), *more)


def test_one_field_is_not_scored_against_itself(tmp_path):
    pairs = table(tmp_path / "pairs.jsonl", source=SOURCES, translation=REFERENCES)
    assert "'translation' would be both the outputs and the references" in refusal(pairs, pairs)
