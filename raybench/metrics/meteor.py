"""METEOR through NLTK. Its synonyms need WordNet, which not every machine has."""

import io
import statistics
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nltk
import regex
from nltk.corpus.reader.wordnet import WordNetCorpusReader
from nltk.stem.porter import PorterStemmer
from nltk.translate.meteor_score import meteor_score

from raybench.metrics.scripts import RARE_UNSPACED, with_spaces
from raybench.metrics.texts import Score, Texts, any_holds, by_sentence, reference_count

DEBIAN_WORDNET = Path("/usr/share/wordnet")  # from the package wordnet-base

_PUNCTUATION = regex.compile(r"[\u3000-\u303f\uff00-\uff20।]")  # NLTK doesn't split these from a word


class _NoOp:
    """Stands in for the stemmer or for WordNet, where there is none."""

    def stem(self, word: str) -> str:
        return word

    def synsets(self, word: str) -> list[Any]:
        return []


class _SystemWordNet(WordNetCorpusReader):  # type: ignore[misc]
    """Reads Debian's WordNet, which lacks two files that METEOR doesn't need."""

    def open(self, file: str) -> Any:
        if file == "lexnames":
            return io.StringIO("".join(f"{number} file{number} 0\n" for number in range(45)))
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        return None


@cache
def installed_wordnet() -> Any | None:
    """Returns NLTK's WordNet or Debian's, or None if neither is installed."""
    try:
        nltk.corpus.wordnet.ensure_loaded()
    except LookupError:
        if not (DEBIAN_WORDNET / "data.noun").exists():
            return None
        nltk.data.path.append(str(DEBIAN_WORDNET))  # NLTK opens nothing outside this list
        with warnings.catch_warnings(action="ignore"):  # it warns that it has no other languages
            return _SystemWordNet(str(DEBIAN_WORDNET), None)
    return nltk.corpus.wordnet


def words(text: str) -> list[str]:
    """Splits as NLTK's `word_tokenize` does, with rules in place of its sentence model, which needs a download."""
    spaced = _PUNCTUATION.sub(r" \g<0> ", with_spaces(text.replace("\n", " ")))
    sentences = by_sentence(spaced).split("\n")
    return [word for sentence in sentences for word in nltk.word_tokenize(sentence, preserve_line=True)]


def score(texts: Texts, wordnet: bool | None) -> Score:
    """Returns the mean METEOR. If `wordnet` is None, synonyms are used where WordNet is installed."""
    synonyms = installed_wordnet() if texts.english and wordnet is not False else None
    if wordnet and texts.english and synonyms is None:
        raise LookupError("WordNet is missing. Run `python -m nltk.downloader wordnet`, or install wordnet-base")
    stemmer = PorterStemmer() if texts.english else _NoOp()
    values = [
        float(meteor_score(list(map(words, references)), words(output), stemmer=stemmer, wordnet=synonyms or _NoOp()))
        for output, references in zip(texts.outputs, texts.references, strict=True)
    ]
    settings = f"stem:{'porter' if texts.english else 'no'}|wordnet:{synonyms.get_version() if synonyms else 'no'}"
    if any_holds(texts, rf"\p{{Tibetan}}{RARE_UNSPACED}"):
        settings += "|unspaced:2"  # the second version of the rules for these scripts
    signature = f"meteor|{reference_count(texts)}|tok:treebank|{settings}|nltk:{version('nltk')}"
    return Score(statistics.fmean(values), signature, lambda: values)
