import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from raybench.metrics.table import LOSS, METRICS, score

OUTPUTS = ["The cats were running home.", "", "He didn't pay $5. She left early!", "A b c d e f"]
REFERENCES = [
    "The cat runs home, quickly.",
    "Nothing here.",
    "She left. He did not pay 5 dollars.",
    "a b c d e f",
]
TEXT_METRICS = [name for name in METRICS if name != LOSS]


@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_equal_to_sacrebleus_command_line(name, tmp_path):
    (tmp_path / "references").write_text("\n".join(REFERENCES) + "\n")
    command = [sys.executable, "-m", "sacrebleu", tmp_path / "references", "-m", name, "-b", "-w", "6"]
    printed = subprocess.run(command, input="\n".join(OUTPUTS) + "\n", capture_output=True, text=True, check=True)
    assert score(name, OUTPUTS, REFERENCES, "en").value == pytest.approx(float(printed.stdout), abs=1e-5)


ascii_text = st.text("ab cing_9'-.,A\n", max_size=40)


@given(ascii_text, ascii_text, st.sampled_from(["rouge1", "rouge2", "rougeL"]), st.booleans())
def test_rouge_equals_the_library_on_ascii(output, reference, name, stem):
    expected = RougeScorer([name], use_stemmer=stem).score(reference, output)[name].fmeasure
    assert score(name, [output], [reference], None, stem=stem).value == expected


def test_rouge_lsum_splits_sentences():
    lined = RougeScorer(["rougeLsum"], use_stemmer=True).score(
        *(t.replace(". ", ".\n") for t in (REFERENCES[2], OUTPUTS[2]))
    )
    ours = {name: score(name, OUTPUTS[2:3], REFERENCES[2:3], "en").value for name in ("rougeL", "rougeLsum")}
    assert ours["rougeL"] < ours["rougeLsum"] == lined["rougeLsum"].fmeasure


def test_rouge_reads_every_script():
    for text in ("Καλημέρα κόσμε", "नमस्ते दुनिया", "你好世界"):
        assert score("rouge2", [text], [text], None).value == 1
    assert score("rouge1", ["schön"], ["schän"], "de").value == 0


@pytest.mark.parametrize("name", TEXT_METRICS)
def test_every_metric_ranks_ignores_order_and_has_a_signature(name):
    some = score(name, OUTPUTS, REFERENCES, "en")
    assert (
        score(name, [""] * 4, REFERENCES, "en").value
        == 0
        < some.value
        < score(name, REFERENCES, REFERENCES, "en").value
    )
    assert score(name, OUTPUTS[::-1], REFERENCES[::-1], "en").value == pytest.approx(some.value)
    assert "|" in some.signature
