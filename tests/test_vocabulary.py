import gzip
import io
import subprocess
import sys

import pytest
import sentencepiece
from helpers import CPU, TINY, model_and_recipe, run_in_process
from hypothesis import given
from hypothesis import strategies as st
from small_models import trained
from small_tokenizers import write_corpus

from raybench.errors import BadInput
from raybench.models import registry as models
from raybench.models.vocabulary import END, SPECIALS, UNKNOWN, Subwords, Words, comes_tokenized, detokenize, tokenize
from raybench.spec import loading
from raybench.training.model_and_data import generate
from raybench.training.trainer import Trainer

TRAIN = "The dog runs.\nThe cat sleeps, and the dog barks.\nA bird sings.\n"


@given(st.text())
def test_tokens_join_back_into_the_text(text):
    assert detokenize(tokenize(text)) == " ".join(text.split())


def test_punctuation_is_no_part_of_a_word():
    vocabulary = Words.learn(["Hund, Hund. (Hund)"], 100)
    assert vocabulary.tokens.count("Hund") == 1
    assert vocabulary.decode(vocabulary.encode("Hund, Katze.")) == "Hund, <unk>."


def test_tokenized_text_keeps_its_tokens_and_a_raw_source_still_finds_them():
    texts = ["a man &apos;s t-shirt , </s> .", "a dog ."]
    assert comes_tokenized(texts) and not comes_tokenized(TRAIN.splitlines()) and not comes_tokenized(["no stop"])
    vocabulary = Words.learn(texts, 100, tokenized=True)
    assert vocabulary.tokens == [*SPECIALS, ".", "a", "&apos;s", ",", "dog", "man", "t-shirt"]
    assert END not in vocabulary.encode(texts[0])
    assert vocabulary.encode_source("A T-shirt, a Dog.") == vocabulary.encode("a t-shirt , a dog .")


@pytest.fixture(scope="module")
def subwords():
    return Subwords.learn(TRAIN.splitlines(), 290)


@given(st.text().filter(lambda text: "▁" not in text))  # SentencePiece's own mark for a space
def test_subwords_spell_any_text(subwords, text):
    assert subwords.decode(subwords.encode(text)) == " ".join(text.split())


def test_subwords_of_real_text_are_as_many_as_asked_and_lose_nothing(corpora):
    train, test = (
        gzip.decompress((corpora / f"multi30k/raw/{name}.de.gz").read_bytes()).decode().splitlines()
        for name in ("train", "val")
    )
    vocabulary = Subwords.learn(train[:5000], 2000)
    assert len(vocabulary) == 2000
    assert [vocabulary.decode(vocabulary.encode(text)) for text in test] == [" ".join(text.split()) for text in test]
    assert sum(len(vocabulary.encode(text)) for text in test) < 2 * sum(len(text.split()) for text in test)


@pytest.fixture
def corpus(tmp_path):
    for split, text in {"train": TRAIN, "valid": "The zebra yawns.\n", "test": "The zebra waltzes.\n"}.items():
        (tmp_path / f"{split}.en").write_text(text)
        (tmp_path / f"{split}.de").write_text(text)
    return {"data": {"path": str(tmp_path), "source": "en", "target": "de"}}


@pytest.mark.parametrize("kind", ["words", "subwords"])
def test_a_vocabulary_knows_the_training_split_alone(corpus, kind):
    model = model_and_recipe(corpus | {"model.vocabulary": kind})[0].model
    for vocabulary in (model.sources, model.targets):
        assert any("dog" in token for token in vocabulary.tokens)
        assert not any("z" in token for token in vocabulary.tokens)


def test_a_file_decides_the_words_and_the_output_is_still_readable(corpus, tmp_path):
    (file := tmp_path / "words").write_text("\ufeff<unk>\r\n<s>\r\n</s>\r\nzebra 9\r\nThe\t4\r\n\r\n.\r\nThe\r\n")
    targets = model_and_recipe(corpus | {"model.target_vocabulary": str(file)})[0].model.targets
    assert targets.tokens[:7] == [*SPECIALS, "zebra", "The", "."]
    assert targets.decode(targets.encode("The dog. The zebra.")) == "The <unk>. The zebra."


def test_anyones_sentencepiece_model_is_a_vocabulary_file(corpus, tmp_path):
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAIN.splitlines()), model_writer=content, vocab_size=26, minloglevel=2
    )
    (file := tmp_path / "pieces.model").write_bytes(content.getvalue())
    targets = model_and_recipe(corpus | {"model.target_vocabulary": str(file)})[0].model.targets
    pieces = sentencepiece.SentencePieceProcessor(str(file)).encode("The cat sings.", out_type=str)
    assert [targets.tokens[index] for index in targets.encode("The cat sings.")] == pieces
    assert targets.decode(targets.encode("The cat sings.")) == "The cat sings."
    assert UNKNOWN in targets.encode("zebra")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent", None, "can't read .*absent"),
        ("latin", b"sch\xf6n\n", "neither UTF-8"),
        ("broken.model", b"dog\n", "nor a SentencePiece"),
        ("vocab.json", b'{"dog": 0}', "no word of the training split"),
    ],
)
def test_a_bad_file_is_refused(corpus, tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=f"model.source_vocabulary: .*{message}"):
        model_and_recipe(corpus | {"model.source_vocabulary": str(tmp_path / name)})


def test_too_few_subwords_are_refused(corpus):
    with pytest.raises(BadInput, match=r"model.vocabulary_size: subwords need 2\d tokens"):
        model_and_recipe(corpus | {"model.vocabulary": "subwords", "model.vocabulary_size": 10})


def test_a_file_is_known_by_its_content(corpus, tmp_path):
    def run(file):
        keys = {"modes": "default", "train.steps": 2, "model.source_vocabulary": str(file)}
        return run_in_process(tmp_path / "out", corpus | keys)

    (file := tmp_path / "words").write_text("dog\ncat\n")
    work = run(file).work
    moved = file.rename(tmp_path / "moved")
    assert run(moved).work == work
    moved.write_text("cat\ndog\n")
    with pytest.raises(BadInput, match=r"another experiment: model.source_vocabulary"):
        run(moved)
    with pytest.raises(BadInput, match="has changed since"):
        model_and_recipe(loading.to_document(loading.load(tmp_path / "out/spec.yaml")))
    moved.unlink()
    assert models.load(next((tmp_path / "out/models").iterdir()))[0].sources.tokens[4:6] == ["dog", "cat"]


def test_a_files_path_is_relative_to_the_spec(tmp_path):
    (tmp_path / "words").write_text("dog\n")
    (tmp_path / "spec.yaml").write_text("model: {target_vocabulary: words}")
    assert loading.load(tmp_path / "spec.yaml").model.target_vocabulary.path == str(tmp_path / "words")


def test_a_saved_gnmt_with_subwords_translates_in_a_new_process(tmp_path):
    gnmt = {"layers": 2, "encoder": "gnmt", "architecture": "gnmt_v2", "attention": "normed_bahdanau"}
    model_and_data, recipe = trained(TINY["model"] | gnmt | {"vocabulary": "subwords"})
    settings = recipe.generate.model_copy(update={"method": "beam", "beam_width": 3, "length_penalty": 2.0})
    models.save(model_and_data.model, recipe.model, settings, model_and_data.dataset.directions, tmp_path)
    texts = [pair.source for pair in model_and_data.dataset.splits["test"]]
    expected = [
        output.text
        for output in generate(model_and_data.model, model_and_data.model.encode_sources(texts), settings, CPU)
    ]
    command = [sys.executable, "-m", "raybench", "generate", tmp_path]
    done = subprocess.run(command, input="\n".join(texts), capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == expected
    assert all(expected) and "▁" not in done.stdout


@pytest.mark.parametrize(
    ("texts", "size"),
    [
        (["a"], 16000),
        (["ja , das ist &apos;s neu .", "<unk> und </s> , <s> @@"], 16000),
        (["▁Die ▁Tü r ▁ist ▁auf ."], 16000),
        (["ประตูเปิดอยู่", "门开着。", "الباب مفتوح", "m² ½ ﬁ 🚪"], 16000),
        (TRAIN.splitlines(), 40),
        ([chr(0x4E00 + index) + " 门" for index in range(600)], 400),
    ],
    ids=["one letter", "tokenized", "pieces", "scripts", "no room for bytes", "no room for letters"],
)
def test_subwords_spell_every_training_target(texts, size):
    vocabulary = Subwords.learn(texts, size)
    assert len(vocabulary) <= size
    assert [vocabulary.decode(vocabulary.encode(text)) for text in texts] == texts


def test_outputs_have_room_where_a_source_is_one_subword(tmp_path):
    data = write_corpus(tmp_path / "corpus", zh=["门开着"], en=["The door is open today ."])
    model = {"family": "lstm", "units": 16, "layers": 1, "encoder": "uni", "dropout": 0}
    changes = {"train.steps": 150, "optimizers.adam.fixed.lr": 0.02, "generate.max_new_tokens": None}
    model_and_data, recipe = model_and_recipe({"data": data, "model": model} | changes)
    Trainer(model_and_data, recipe).train(150)
    assert model_and_data.score("test", recipe.metrics, recipe.generate)[1] == [("The door is open today .", False)]
