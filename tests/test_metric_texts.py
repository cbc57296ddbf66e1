"""What every metric does with sentence markers, Unicode forms, scripts without spaces and Turkish case."""

import subprocess
import sys
import unicodedata

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from raybench.metrics import registry
from raybench.metrics.cleaning import UNWRITABLE, clean
from raybench.metrics.corrections import changed_scores
from raybench.metrics.texts import Texts
from raybench.spec.metric import Metric

NAMES = [name for name, row in registry.METRICS.items() if name != registry.LOSS and not row.downloads]


def score(name, outputs, references, language=None, **options):
    options = {"wordnet": False} | options if name == "meteor" else options
    return registry.score(Metric(name=name, **options), Texts(outputs, [[one] for one in references], language))


def values(outputs, references, language=None):
    return {name: score(name, outputs, references, language).value for name in NAMES}


def cleaned(outputs, references):
    texts, _ = clean(Texts(outputs, [[one] for one in references]), boundary="\n", lowercases=False)
    return list(texts.outputs), [row[0] for row in texts.references]


# Sentence markers

OUTPUT = ["The bridge will open in May.", "Its builders ran out of steel twice."]
REFERENCE = ["The builders were short of steel.", "The new bridge will open in May."]
FORMS = [
    "{}<n>{}",
    "{} <n> {}",
    "{} <n>{}",
    "{}<q>{}",
    "<t> {} </t> <t> {} </t>",
    "<s> {} </s> <s> {} </s>",
    "<s>{}</s><s>{}</s>",
    "<S> {} </S><S> {} </S>",
    "{} </s> {} </s>",
    "</s><s>{}<n>{}</s><pad><pad>",
    "{} [X_SEP] {}",
    "<t> {} </t> <t> {}",
]


@pytest.mark.parametrize("form", FORMS)
def test_markers_score_as_the_sentences_alone_do(form):
    plain = values([" ".join(OUTPUT)], [" ".join(REFERENCE)])
    assert values([form.format(*OUTPUT)], [form.format(*REFERENCE)]) == plain
    assert values([form.format(*OUTPUT)], [" ".join(REFERENCE)]) == plain
    assert values([" ".join(OUTPUT)], [form.format(*REFERENCE)]) == plain


@pytest.mark.parametrize("form", ["{}<n>{}", "{}<q>{}", "<t> {} </t> <t> {} </t>", "{} . <n> {}"])
def test_a_marker_ends_a_sentence_that_has_no_full_stop(form):
    first, second = "ice closed the port", "ships waited outside"
    lined = RougeScorer(["rougeLsum"]).score(f"{first}\n{second}", f"{second}\n{first}")["rougeLsum"].fmeasure
    ours = score("rougeLsum", [form.format(second, first)], [form.format(first, second)])
    assert ours.value == lined == 1 and ours.signature.endswith("|markers:boundaries")


REAL_TEXT = [
    "The loop ends when a < n and t > 0.",
    "Retry <n> times before giving up.",
    "Done. <n> files were copied.",
    "Usage: tail -n <n>",
    "Press <q> to quit, or <s> to save.",
    "Now only 5 € instead of <s>9 €</s>!",
    "<s>Sold out</s>",
    "She said <q>Come in.</q> and left.",
    "<q>Less is more.</q>",
    "Returns a List<T> of <b>all</b> rows.<br>See <t>below</t> too.",
    "It is saved as page<n>.png in this folder.",
    "还剩 3 分钟，共有<n>个文件 未保存",
]


@pytest.mark.parametrize("text", REAL_TEXT)
def test_markup_and_placeholders_are_scored_as_sacrebleu_scores_them(text):
    output = f"{text} Thanks"
    ours = score("chrf", [output], [text])
    assert ours.value == sacrebleu.corpus_chrf([output], [[text]]).score and "markers" not in ours.signature


def test_the_references_decide_what_a_tag_is():
    strings = ["Noch <n> Tage", "Fertig. <n> Dateien kopiert.", "Warte <n> Sekunden"]
    assert cleaned(["Ende.<n>Neu."] * 3, strings) == (["Ende.<n>Neu."] * 3, strings)
    assert cleaned(["so <n> on <n>"], ["One.<n>Two."]) == (["so\non"], ["One.\nTwo."])
    summaries = [f"item {number} sold <n> stock is low" for number in range(20)]
    assert cleaned(summaries, summaries)[1] == [text.replace(" <n> ", "\n") for text in summaries]


PIECES = ["<n>", "<s>", "</s>", "<t>", "</t>", "<q>", "</q>", "<pad>", " ", ".", "ab", "Cd", "\u200b", "ก", "e\u0301"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=10).map("".join), min_size=1, max_size=4))
def test_equal_texts_stay_equal_and_lose_no_word(texts):
    outputs, references = cleaned(texts, texts)
    assert outputs == references
    assert [(one.count("ab"), one.count("Cd")) for one in outputs] == [(t.count("ab"), t.count("Cd")) for t in texts]


# Unicode


def test_canonically_equal_texts_are_one_text():
    output, reference = "Tiếng chuông đã vang lên ở phố cổ.", "Tiếng chuông vang lên ở khu phố cổ."
    apart = [[unicodedata.normalize("NFD", text)] for text in (output, reference)]
    assert (
        values(apart[0], [reference], "vi") == values([output], apart[1], "vi") == values([output], [reference], "vi")
    )
    assert score("bleu", apart[0], [reference]).signature.endswith("|unicode:nfc")


def test_the_mark_for_an_unwritable_character_is_no_word():
    reference = ["Öffnen Sie die Klappe bei < 3 Grad ."]
    marked = f"{UNWRITABLE}ffnen Sie die Klappe bei {UNWRITABLE} 3 Grad ."
    assert values([marked], reference, "de") == values(["ffnen Sie die Klappe bei 3 Grad ."], reference, "de")
    assert score("chrf", [UNWRITABLE], [UNWRITABLE]).value == 0


# Scripts without spaces: a reference, the same with one word changed, and an unrelated sentence.

UNSPACED = {
    "bo": ("ང་སང་ཉིན་ཞོགས་པ་སློབ་གྲྭ་ལ་འགྲོ་གི་ཡིན།", "ང་སང་ཉིན་ཞོགས་པ་ཁྲོམ་ལ་འགྲོ་གི་ཡིན།", "ཇ་འདི་ཚ་པོ་འདུག།"),
    "km": ("ខ្ញុំនឹងទៅសាលារៀននៅព្រឹកថ្ងៃស្អែក។", "ខ្ញុំនឹងទៅផ្សារនៅព្រឹកថ្ងៃស្អែក។", "តែនេះក្តៅណាស់។"),
    "lo": ("ຂ້ອຍຈະໄປໂຮງຮຽນໃນຕອນເຊົ້າມື້ອື່ນ", "ຂ້ອຍຈະໄປຕະຫຼາດໃນຕອນເຊົ້າມື້ອື່ນ", "ແມວສີດຳກິນປາ"),
    "my": ("ကျွန်တော်မနက်ဖြန်မနက်ကျောင်းကိုသွားမယ်။", "ကျွန်တော်မနက်ဖြန်မနက်ဈေးကိုသွားမယ်။", "ဒီရေအရမ်းပူတယ်။"),
    "th": ("ฉันจะไปโรงเรียนในตอนเช้าวันพรุ่งนี้", "ฉันจะไปตลาดในตอนเช้าวันพรุ่งนี้", "แมวสีดำกินปลา"),
    "zh": ("我明天早上要和弟弟一起去学校。", "我明天早上要和弟弟一起去市场。", "这杯茶太烫了。"),
    "ja": ("私は明日の朝に弟と学校へ行きます。", "私は明日の朝に弟と市場へ行きます。", "このお茶が熱い。"),
}


@pytest.mark.parametrize("language", UNSPACED)
def test_one_wrong_word_costs_a_part_of_the_score_in_a_script_without_spaces(language):
    reference, near, unrelated = UNSPACED[language]
    for name in set(NAMES) - {"bleu_tokenized"}:
        row = registry.METRICS[name]
        found = [score(name, [output], [reference], language).value for output in (reference, near, unrelated)]
        assert found == [score(name, [output], [reference]).value for output in (reference, near, unrelated)]
        same, close, far = (value / row.scale if row.maximize else 1 - value / row.scale for value in found)
        assert same > 0.99 and 0.5 < close < 0.95 and far < 0.25, name


def test_tibetan_is_counted_in_syllables_and_a_full_stop_is_no_word():
    reference, near, _ = UNSPACED["bo"]  # 11 syllables and 10, of which 9 are shared, and each has a full stop
    assert score("rouge1", [near], [reference]).value == pytest.approx(2 * 9 / 21)
    assert score("ter", [near], [reference]).value == pytest.approx(100 * 2 / 12)
    assert (
        score("bleu", [near], [reference], "dz").value
        == sacrebleu.corpus_bleu([near], [[reference]], tokenize="char").score
    )
    assert score("rouge1", ["ទឹក។"], ["បាយ។"]).value == score("rouge1", ["ရေ။"], ["ဆန်။"]).value == 0
    assert score("rougeLsum", ["ទឹក។បាយ។"], ["បាយ។ទឹក។"]).value == 1


def test_zero_width_spaces_between_words_change_no_score():
    reference, near, _ = UNSPACED["km"]
    typed = reference.replace("ទៅ", "\u200bទៅ\u200b")
    spaced = reference.replace("ទៅ", " ទៅ ")
    assert values([near], [typed]) == values([near], [spaced])
    assert [score(name, [reference], [typed]).value for name in ("bleu", "chrf++")] == pytest.approx([100, 100])


@pytest.mark.parametrize("language", ["zh", "ja"])
def test_chrf_with_words_stays_sacrebleus_for_the_languages_that_it_supports(language):
    reference, near, _ = UNSPACED[language]
    theirs = sacrebleu.corpus_chrf([near], [[reference]], word_order=2).score
    assert score("chrf++", [near], [reference], language).value == theirs


# Turkish case


@pytest.mark.parametrize("language", ["tr", "az", "tr-TR", None])
def test_turkish_capitals_are_lowered_to_their_own_letters(language):
    upper, lower = ["IŞIK İÇERİ GİRDİ VE ODA ISINDI"], ["ışık içeri girdi ve oda ısındı"]
    for name, options in [("rouge2", {}), ("meteor", {}), ("ter", {}), ("bleu", {"lowercase": True})]:
        best = score(name, lower, lower, language, **options).value
        assert score(name, upper, lower, language, **options).value == best
        assert score(name, lower, upper, language, **options).value == best
    assert score("rouge1", ["KIR"], ["kir"], "tr").value == 0
    assert score("chrf", upper, lower, language).value == sacrebleu.corpus_chrf(upper, [lower]).score


def test_a_turkish_name_doesnt_make_english_turkish():
    found = score("rouge1", ["it is raining in Niğde"], ["It is rains in Niğde"])
    assert found.value == 1 and "stem:porter" in found.signature


# What has changed since the first release


@pytest.mark.parametrize(
    ("language", "reference", "expected"),
    [
        ("de", "Ich sah <b>nichts</b>, wenn a < n war.", []),
        ("zh", UNSPACED["zh"][0], []),
        ("en", "It rained.<n>We left.", ["bleu, chrf, chrf++, rouge1, meteor have changed: sentence markers"]),
        ("tr", "İki kişi geldi.", ["of rouge1, meteor have changed: İ and I"]),
        ("th", UNSPACED["th"][0], ["of chrf++ have changed: text in a script without"]),
        (None, UNSPACED["bo"][0], ["of bleu, chrf++, meteor have changed: text in a script without"]),
        ("km", UNSPACED["km"][0], ["of chrf++ have changed", "of rouge1 have changed: the punctuation"]),
    ],
)
def test_the_corrections_that_touch_a_corpus_are_named(language, reference, expected):
    metrics = [Metric(name=name) for name in ("loss", "bleu", "chrf", "chrf++", "rouge1", "meteor")]
    found = changed_scores(metrics, language, [reference])
    assert len(found) == len(expected) and all(part in one for part, one in zip(expected, found, strict=True))


def test_naming_the_corrections_imports_no_scoring_library():
    code = "import sys, raybench.metrics.corrections; print({'torch', 'nltk', 'sacrebleu'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
