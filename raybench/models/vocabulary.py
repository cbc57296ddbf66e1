"""Vocabularies: words or subwords, learned from the training split or read from a file."""

import hashlib
import io
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import regex

from raybench import cache
from raybench.corpora.dataset import Pairs
from raybench.digests import digest
from raybench.errors import BadSpec
from raybench.models.config import FromScratchConfig, VocabularyFile
from raybench.models.contract import Ids

Side = Literal["source", "target"]

SPECIALS = ["<pad>", "<unk>", "<s>", "</s>"]
PAD, UNKNOWN, START, END = range(4)

_SAMPLE_PAIRS = 10_000  # enough to tell how a corpus is written
_MAX_CHARACTERS = 50_000_000  # that subwords are learned from. SentencePiece holds them in memory

# Marks the side on which a token touches its neighbour. Python counts it as white space, so no word holds it.
_JOINER = "\x1f"

# SentencePiece writes a space as "▁", so a "▁" of the text goes in as a code point that Unicode keeps out of texts.
_SPACE_MARK, _ESCAPED_SPACE_MARK = "▁", "\ufdd0"
_BYTES = 256

# A word, or else one character: punctuation, or a letter of a script that is written without spaces.
_PIECE = regex.compile(r"(?V1)([[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+)|(\X)")
_PUNCTUATED = regex.compile(r"(\p{P}*)(.*?)(\p{P}*)")


def tokenize(text: str) -> list[str]:
    """Splits punctuation from words, in a way that `detokenize` undoes."""
    tokens = []
    for chunk in text.split():
        pieces = _PIECE.findall(chunk)
        for index, (word, mark) in enumerate(pieces):
            before = _JOINER if index else ""
            after = _JOINER if index + 1 < len(pieces) and pieces[index + 1][0] else ""
            tokens.append(word or before + mark + after)
    return tokens


def detokenize(tokens: Iterable[str]) -> str:
    return " ".join(tokens).replace(f"{_JOINER} ", _JOINER).replace(f" {_JOINER}", "").replace(_JOINER, "")


def comes_tokenized(texts: Iterable[str]) -> bool:
    """Tells whether the texts are already tokenized, which they are if most final full stops follow a space."""
    last_words = [text.split()[-1] for text in texts if text.strip()]
    stands_apart = [len(word) == 1 for word in last_words if word[-1] in ".。"]
    return 2 * sum(stands_apart) > len(stands_apart)


class Vocabulary(ABC):
    """Maps text to ids and back. The first four ids are the special tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = list(dict.fromkeys([*SPECIALS, *tokens]))
        # A "</s>" in a text is an unknown word, and not its end.
        self._ids = {token: index for index, token in enumerate(self.tokens) if index > END}

    def __len__(self) -> int:
        return len(self.tokens)

    @abstractmethod
    def split(self, text: str) -> list[str]:
        """Splits a text into tokens."""

    @abstractmethod
    def join(self, tokens: list[str]) -> str:
        """Undoes `split`."""

    @abstractmethod
    def stored(self) -> tuple[str, bytes]:
        """Returns the suffix and the content of its file, which holds all that decides a text's ids."""

    def encode(self, text: str) -> Ids:
        return [self._ids.get(token, UNKNOWN) for token in self.split(text)]

    def encode_source(self, text: str) -> Ids:
        """Encodes a source. It is never written out again, so a subclass may read it more loosely."""
        return self.encode(text)

    def decode(self, ids: Ids) -> str:
        return self.join([self.tokens[index] for index in ids if index not in (PAD, START, END)])

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.stored()[1]).hexdigest()

    def save(self, folder: Path, side: Side) -> None:
        suffix, content = self.stored()
        (folder / f"{side}-vocabulary{suffix}").write_bytes(content)


class Words(Vocabulary):
    """A word-level vocabulary. With `tokenized`, text is split at its spaces alone, and written in the same way."""

    def __init__(self, tokens: Iterable[str], tokenized: bool) -> None:
        super().__init__(tokens)
        self.tokenized = tokenized

    @classmethod
    def learn(cls, texts: Iterable[str], size: int, tokenized: bool = False) -> "Words":
        """Keeps the commonest tokens. `size` counts the special tokens too."""
        chunks = Counter(chunk for text in texts for chunk in text.split())
        counts: Counter[str] = Counter()
        for chunk, count in chunks.items():
            for token in [chunk] if tokenized else tokenize(chunk):
                counts[token] += count
        commonest = sorted(counts.keys() - SPECIALS, key=lambda token: (-counts[token], token))
        return cls(commonest[: size - len(SPECIALS)], tokenized)

    def split(self, text: str) -> list[str]:
        if self.tokenized:
            return text.split()
        tokens = []
        for chunk in text.split():
            tokens += [chunk] if chunk in self._ids else tokenize(chunk)
        return tokens

    def join(self, tokens: list[str]) -> str:
        return detokenize(tokens)

    def encode_source(self, text: str) -> Ids:
        """Looks an unknown word up again without its outer punctuation, and then in lower case.

        A model that was trained on tokenized, lower-cased text can therefore read raw text too.
        """
        ids = []
        for token in self.split(text):
            if token in self._ids:
                ids.append(self._ids[token])
                continue
            before, word, after = _PUNCTUATED.fullmatch(token).groups() if self.tokenized else ("", token, "")
            parts = filter(None, [*before, word, *after])
            ids += [self._ids.get(part) or self._ids.get(part.lower(), UNKNOWN) for part in parts]
        return ids

    def stored(self) -> tuple[str, bytes]:
        return ".json", json.dumps({"tokenized": self.tokenized, "tokens": self.tokens}, ensure_ascii=False).encode()


class Subwords(Vocabulary):
    """A SentencePiece model. Its pieces are renumbered, so that the special tokens have the usual four ids."""

    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(model_proto=model)
        self._model = model
        self._pieces = pieces
        usable = (i for i in range(len(pieces)) if not pieces.is_control(i) and not pieces.is_unknown(i))
        super().__init__(map(pieces.id_to_piece, usable))
        self._escapes = _ESCAPED_SPACE_MARK in self._ids

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> "Subwords":
        """Learns a byte-pair encoding. Rare characters are spelled in bytes, and only white space is normalised."""
        sentences = [" ".join(text.split()).replace(_SPACE_MARK, _ESCAPED_SPACE_MARK) for text in texts]
        has_marks = any(_ESCAPED_SPACE_MARK in sentence for sentence in sentences)
        options = {"required_chars": _ESCAPED_SPACE_MARK} if has_marks else {}
        try:
            return cls(_train_subwords(sentences, size, byte_fallback=True, **options))
        except RuntimeError as error:
            if "required_chars" not in str(error):
                raise

        # The size doesn't hold the bytes and all the usual characters together.
        counts = Counter("".join(sentences))
        room = size - len(SPECIALS) - 1  # the mark for a space takes one
        if len(counts) <= room:
            return cls(_train_subwords(sentences, size, character_coverage=1.0))
        if room <= _BYTES + 1:
            needed = min(len(counts), _BYTES + 2) + size - room
            raise BadSpec(
                "model.vocabulary_size",
                f"subwords need {needed} tokens for this corpus's characters alone. "
                "Give well over that, or set model.vocabulary to words.",
            )
        # The commonest characters get half of the room, and the others are left to the bytes.
        rare = [one for one, _ in counts.most_common()[(room - _BYTES) // 2 :] if one != _ESCAPED_SPACE_MARK]
        blanks = dict.fromkeys(map(ord, rare), " ")
        return cls(_train_subwords([one.translate(blanks) for one in sentences], size, byte_fallback=True, **options))

    def split(self, text: str) -> list[str]:
        text = text.replace(_SPACE_MARK, _ESCAPED_SPACE_MARK) if self._escapes else text
        pieces: list[str] = self._pieces.encode(" ".join(text.split()), out_type=str)
        return pieces

    def join(self, tokens: list[str]) -> str:
        text = " ".join(self._pieces.decode_pieces(tokens).split())  # a byte could be a line break
        return text.replace(_ESCAPED_SPACE_MARK, _SPACE_MARK) if self._escapes else text

    def stored(self) -> tuple[str, bytes]:
        return ".model", self._model


def _train_subwords(sentences: list[str], size: int, **options: Any) -> bytes:
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        pad_id=3,  # so that the size counts all four special tokens
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        max_sentence_length=1 << 30,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def load(folder: Path, side: Side) -> Vocabulary:
    """Opens the vocabulary that `Vocabulary.save` wrote for one side."""
    path = folder / f"{side}-vocabulary.model"
    if path.exists():
        return Subwords(path.read_bytes())
    return Words(**json.loads(path.with_suffix(".json").read_bytes()))


def vocabulary_for(config: FromScratchConfig, train: Pairs, side: Side) -> Vocabulary:
    """Reads one side's vocabulary from the config's file, or else learns it from `train` and caches it."""

    def texts(pairs: Pairs) -> Iterator[str]:
        return (getattr(pair, side) for pair in pairs)

    def learn(folder: Path) -> None:
        examples = list(texts(train.sample(_SAMPLE_PAIRS)))
        if config.vocabulary == "words":
            Words.learn(texts(train), config.vocabulary_size, comes_tokenized(examples)).save(folder, side)
        else:
            sample = train.sample(max(1, _MAX_CHARACTERS * len(examples) // sum(map(len, examples))))
            Subwords.learn(texts(sample), config.vocabulary_size).save(folder, side)

    file = config.files.get(f"{side}_vocabulary")
    if file:
        try:
            return _from_file(file, list(texts(train.sample(_SAMPLE_PAIRS))))
        except ValueError as error:
            raise BadSpec(f"model.{side}_vocabulary", f"{error}.") from None
    key = digest(config.vocabulary, config.vocabulary_size, train.fingerprint, side, _ESCAPED_SPACE_MARK)
    return load(cache.built_once("vocabularies", key, learn), side)


def _from_file(file: VocabularyFile, texts: list[str]) -> Vocabulary:
    """Reads a SentencePiece model or a word list. `texts` is a sample of the training split."""
    content = file.read()
    try:
        if content and file.path.endswith(".model"):
            return Subwords(content)
        lines = content.decode("utf-8-sig").splitlines()
    except (RuntimeError, UnicodeDecodeError):
        raise ValueError(
            f"{file.path} is neither UTF-8 text with one token a line, nor a SentencePiece .model"
        ) from None
    words = dict.fromkeys(line.split()[0] for line in lines if line.strip())  # a count may follow the word
    tokenized = comes_tokenized(texts)
    split = str.split if tokenized else tokenize
    used = {token for text in texts for token in split(text)}
    if not used & words.keys():
        raise ValueError(f"{file.path} has no word of the training split. Give a file with one token a line")
    # In raw text, the file's punctuation also occurs joined to its neighbours.
    joined = sorted(token for token in used if token.strip(_JOINER) in words)
    return Words([*words, *joined], tokenized)
