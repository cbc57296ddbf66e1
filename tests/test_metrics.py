import json
import random
import socket
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import nltk
import pytest
from helpers import command, run_in_process
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.meteor_score import meteor_score
from rouge_score.rouge_scorer import RougeScorer

from raybench.metrics import registry
from raybench.metrics.meteor import installed_wordnet
from raybench.metrics.texts import Texts
from raybench.spec.metric import Metric

OUTPUTS = ["The cats were running home.", "", "He didn't pay $5. She left early!", "A b c d e f"]
REFERENCES = ["The cat runs home, quickly.", "Nothing here.", "She left. He did not pay 5 dollars.", "a b c d e f"]
DISTILBERT = {"model": "distilbert/distilbert-base-uncased"}
LENGTH_GAP = str(Path(__file__).parent / "length_gap")


def score(name, outputs, references, language=None, **options):
    options = DISTILBERT | options if name == "bertscore" else options
    references = [[one] if isinstance(one, str) else one for one in references]
    return registry.score(Metric(name=name, **options), Texts(outputs, references, language))


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


@pytest.fixture(scope="module")
def summaries(corpora):
    """Three people's summaries of each of 30 papers. The first serves as the output."""
    records = map(json.loads, (corpora / "scitldr/test.jsonl").read_text("utf-8").splitlines())
    rows = [[" ".join(text.split()) for text in record["target"][:3]] for record in records]
    rows = [row for row in rows if len(row) == 3 and all(map(str.isascii, row))][:30]
    return [row[0] for row in rows], [row[1:] for row in rows]


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ("bleu,chrf,ter", ["-m", "bleu", "chrf", "ter"]),
        ("bleu_tokenized,chrf++", ["-m", "bleu", "chrf", "-tok", "none", "-s", "none", "--chrf-word-order", "2"]),
    ],
)
def test_the_score_command_equals_sacrebleus(names, flags, summaries, tmp_path):
    outputs, references = summaries
    hyp = write(tmp_path / "hyp", ["", *outputs[1:-1], ""])
    refs = [write(tmp_path / f"ref{n}", lines) for n, lines in enumerate(zip(*references, strict=True))]
    theirs = subprocess.check_output([sys.executable, "-m", "sacrebleu", *refs, "-i", hyp, *flags, "-w", "8"])
    ours = command("score", "--hyp", hyp, "--ref", refs[0], "--ref", refs[1], "--metrics", names, "--json")
    assert list(json.loads(ours.out).values()) == pytest.approx([one["score"] for one in json.loads(theirs)], abs=1e-7)
    assert all(one["signature"] in ours.err for one in json.loads(theirs))


def test_chinese_is_tokenized_as_sacrebleu_would_even_if_nobody_says_it_is_chinese(tmp_path):
    hyp, ref = (
        write(tmp_path / "hyp", ["我今天想去北京看朋友。"]),
        write(tmp_path / "ref", ["我明天想去北京看我的朋友。"]),
    )
    theirs = subprocess.check_output(
        [sys.executable, "-m", "sacrebleu", ref, "-i", hyp, "-l", "en-zh", "-b", "-w", "6"]
    )
    ours = json.loads(command("score", "--hyp", hyp, "--ref", ref, "--json").out)
    assert ours == json.loads(command("score", "--hyp", hyp, "--ref", ref, "--target", "yue_Hant", "--json").out)
    assert 0 < ours["bleu"] == pytest.approx(float(theirs), abs=1e-5)


@pytest.mark.parametrize(
    ("hyp", "arguments", "message"),
    [
        (["a"], [], "has 1 lines and"),
        (["a", "b", "c"], [], "has 3 lines and"),
        (["a", "b"], ["--metrics", "blue"], "Did you mean 'bleu'"),
        (["a", "b"], ["--metrics", "loss"], "needs a model"),
        (["a", "b"], ["--set", "metrics.bleu.tokenize=moses"], "tokenize is one of"),
    ],
)
def test_score_refuses(hyp, arguments, message, tmp_path):
    files = "--hyp", write(tmp_path / "hyp", hyp), "--ref", write(tmp_path / "ref", ["a", "b"])
    outcome = command("score", *files, *arguments)
    assert (outcome.status, outcome.out) == (2, "") and message in outcome.err


ascii_text = st.text("ab cing_9'-.,A\n", max_size=40)


@given(ascii_text, ascii_text, st.sampled_from(["rouge1", "rouge2", "rougeL"]), st.booleans())
def test_rouge_equals_the_library_on_ascii(output, reference, name, stem):
    expected = RougeScorer([name], use_stemmer=stem).score(reference, output)[name].fmeasure
    assert score(name, [output], [reference], stem=stem).value == expected


def test_rouge_takes_the_best_reference(summaries):
    scorer = RougeScorer(["rouge2"], use_stemmer=True)
    each = [max(scorer.score(r, out)["rouge2"].fmeasure for r in refs) for out, refs in zip(*summaries, strict=True)]
    assert score("rouge2", *summaries).examples() == each


def test_rouge_lsum_finds_the_sentences_that_the_library_must_be_given():
    output = ["Mr. Smith met Dr. Jones in the U.S. on Monday.", "She left!", "J. Lee stayed."]
    reference = ["J. Lee left.", "Dr. Jones met Mr. Smith, e.g. on Monday."]
    scorer = RougeScorer(["rougeLsum"], use_stemmer=True)
    lined, unsplit = (scorer.score(gap.join(reference), gap.join(output))["rougeLsum"].fmeasure for gap in "\n ")
    assert {score("rougeLsum", [gap.join(output)], [gap.join(reference)]).value for gap in "\n "} == {lined}
    assert score("rougeLsum", [" ".join(output)], [" ".join(reference)], split=False).value == unsplit < lined


@pytest.mark.parametrize("text", ["Καλημέρα κόσμε", "नमस्ते दुनिया", "你好世界"])
def test_rouge_reads_every_script_unless_the_classic_form_is_asked_for(text):
    assert {score(name, [text], [text]).value for name in ("rouge1", "rouge2", "rougeL", "rougeLsum")} == {1}
    assert score("rouge1", [text], [text], ascii=True).value == 0
    assert score("rouge1", ["schön"], ["schän"], "de").value == 0


def test_meteor_equals_nltk_and_says_whether_it_had_synonyms(summaries):
    if (wordnet := installed_wordnet()) is None:
        pytest.skip("install WordNet, as with Debian's wordnet-base")

    # Each of these is one sentence, so NLTK needs no sentence model for it.
    rows = [(out, refs) for out, refs in zip(*summaries, strict=True) if ". " not in "|".join([out, *refs])]
    rows.append(("Mr. Lee left the U.S. today.", ["Mr. Lee has left the U.S. now."]))
    words = partial(nltk.word_tokenize, preserve_line=True)
    each = [meteor_score(map(words, refs), words(out), wordnet=wordnet) for out, refs in rows]
    assert len(rows) > 15 and score("meteor", *zip(*rows, strict=True)).examples() == each
    having, lacking = (score("meteor", ["the car"], ["the auto"], wordnet=wanted) for wanted in (None, False))
    assert (having.value, lacking.value) == (1 - 0.5 * (1 / 2) ** 3, 0.25)
    assert "wordnet:3.0" in having.signature and "wordnet:no" in lacking.signature


def test_bertscore_equals_the_library_and_survives_a_long_text(summaries):
    import bert_score

    outputs, references = (side[:8] for side in summaries)
    expected = bert_score.score(outputs, references, model_type=DISTILBERT["model"], num_layers=5)[2].tolist()
    ours = score("bertscore", [*outputs, "", "word " * 600], [*references, "Some text.", "word " * 600])
    assert ours.examples() == pytest.approx([*expected, 0, 1], abs=1e-5)


@pytest.mark.parametrize("name", [name for name in registry.METRICS if name != registry.LOSS])
def test_every_metric_ranks_ignores_order_and_scores_each_example(name, monkeypatch):
    row = registry.METRICS[name]
    if not row.downloads:
        monkeypatch.delattr(socket, "socket")
    worst, some, best = (score(name, texts, REFERENCES, "en") for texts in ([""] * 4, OUTPUTS, REFERENCES))
    if row.maximize:
        assert 0 == worst.value < some.value < best.value <= row.scale + 1e-6
    else:
        assert 0 == best.value < some.value < worst.value == 100
    order = random.Random(0).sample(range(4), 4)
    shuffled = score(name, [OUTPUTS[i] for i in order], [REFERENCES[i] for i in order], "en")
    assert shuffled.value == pytest.approx(some.value, abs=1e-12)
    assert shuffled.examples() == [some.examples()[i] for i in order]
    assert "|" in some.signature


def test_each_direction_is_scored_alone():
    groups = {
        "en-de": Texts(OUTPUTS, [[r] for r in REFERENCES], "de"),
        "en-zh": Texts(["你好吗朋友"], [["你好吗朋友"]], "zh"),
    }
    both = registry.score_by_direction(Metric(name="bleu"), groups)
    assert both.value == pytest.approx((score("bleu", OUTPUTS, REFERENCES).value + 100) / 2)
    assert "tok:13a" in both.signature and "tok:zh" in both.signature and len(both.examples()) == 5


def test_a_metric_of_the_evaluate_library_with_its_options():
    squared = score("gap", ["a", "abcd"], ["abc", "a"], evaluate=LENGTH_GAP, key="gaps", power=2)
    assert (squared.value, squared.examples()) == (6.5, [4, 9]) and "power:2" in squared.signature


def test_a_metric_of_the_evaluate_library_is_an_objective_whose_direction_is_found(tmp_path):
    spec = {"metrics": [f"evaluate:{LENGTH_GAP}", "ter"], "search.objective": "length_gap", "strategies": "random"}
    results = run_in_process(tmp_path, spec | {"search.budget": 4})
    objectives, final = [trial.objective for trial in results.trials], results.final_of(results.searches[1])
    assert results.searches[1].objective == min(objectives) < max(objectives)
    kept = list(map(json.loads, (results.folder.outputs / f"{final.key}.jsonl").read_text("utf-8").splitlines()))
    assert final.test["length_gap"] == statistics.fmean(abs(len(o["output"]) - len(o["references"][0])) for o in kept)
    assert all(one["scores"]["ter"] == score("ter", [one["output"]], [one["references"]]).value for one in kept)
    assert final.capped_share == statistics.fmean(one["capped"] for one in kept)
