"""Extends a pretrained tokenizer, so that it can spell every character of a training split.

The characters become ordinary pieces of the tokenizer's own model. `add_tokens` would put spaces around them.
"""

import base64
import json
import unicodedata
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers.normalizers import Precompiled
from transformers import AutoTokenizer

from raybench import cache
from raybench.corpora.dataset import Pairs
from raybench.digests import digest

_CHUNK = 10_000  # pairs that are read at once
_SPACE_MARK = "▁"  # SentencePiece writes a space so, and no piece can spell the character itself
# A unigram model scores an unknown character this far below its rarest piece. A new piece with that score takes the
# unknown token's place, and changes no other choice of pieces.
_UNKNOWN_PENALTY = 10.0


class Characters(NamedTuple):
    """The distinct characters of each side, in order, without white space and control characters."""

    source: str
    target: str


class Extension(NamedTuple):
    """What a tokenizer needs in order to spell some text."""

    added: str  # the characters that become pieces
    protected: str  # the characters that its normalizer must no longer rewrite, as it would "²" to "2"


def characters_in(pairs: Pairs) -> Characters:
    """Returns the characters of each side. The pairs are read once on a machine, and the answer is cached."""

    def write(folder: Path) -> None:
        (folder / "characters.json").write_text(json.dumps(_scan(pairs)), encoding="utf-8")

    folder = cache.built_once("characters", pairs.fingerprint, write)
    return Characters(*json.loads((folder / "characters.json").read_text(encoding="utf-8")))


def _scan(pairs: Pairs) -> Characters:
    seen = np.zeros((2, 0x110000), dtype=bool)  # for each side and code point
    remaining = iter(pairs)
    while chunk := list(islice(remaining, _CHUNK)):
        for side in (0, 1):
            text = "".join(str(pair[side]) for pair in chunk)
            seen[side, np.frombuffer(text.encode("utf-32-le"), "<u4")] = True
    source, target = (_printable(map(chr, np.flatnonzero(side).tolist())) for side in seen)
    return Characters(source, target)


def _printable(characters: Iterable[str]) -> str:
    visible = {char for char in characters if not char.isspace() and unicodedata.category(char) != "Cc"}
    return "".join(sorted(visible - {_SPACE_MARK}))


def extension_for(tokenizer: Any, characters: Characters) -> Extension:
    """Finds what the tokenizer lacks. The answer is empty for a kind of tokenizer that can't be extended.

    A target must be written as it stands, so its characters are protected from the normalizer. A source is only
    read, so it is enough that its normalized form can be spelled.
    """
    character_map = _character_map(tokenizer)
    if character_map is None:
        return Extension("", "")
    normalize = Precompiled(character_map).normalize_str if character_map else str
    protected = [char for char in characters.target if normalize(char) != char]
    normalized_source = "".join(normalize(char) for char in characters.source if char not in protected)
    needed = set(_printable(normalized_source + characters.target)) - set(protected)
    lacking = [char for char in needed if _is_unknown(tokenizer, char)]
    return Extension("".join(sorted(protected + lacking)), "".join(protected))


def _character_map(tokenizer: Any) -> bytes | None:
    """Returns the normalizer's compiled rules, which may be empty, or None if the tokenizer can't be extended."""
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        if rules["model"]["type"] not in ("Unigram", "BPE"):
            return None
        return next((base64.b64decode(step["precompiled_charsmap"]) for step in _compiled_steps(rules)), b"")
    if hasattr(tokenizer, "spm_target") and not tokenizer.separate_vocabs:  # Marian
        model = sentencepiece_model_pb2.ModelProto.FromString(tokenizer.spm_target.serialized_model_proto())
        return bytes(model.normalizer_spec.precompiled_charsmap)
    return None


def _compiled_steps(rules: dict[str, Any]) -> list[dict[str, Any]]:
    normalizer = rules["normalizer"] or {}
    return [step for step in normalizer.get("normalizers", [normalizer]) if step.get("type") == "Precompiled"]


def _is_unknown(tokenizer: Any, character: str) -> bool:
    """Tries the character alone and doubled, since it may be known only at a word's start or in a longer piece."""
    probe = f"{character} {character}{character}"
    encodings = tokenizer(text=probe), tokenizer(text_target=probe)
    return any(tokenizer.unk_token_id in encoding["input_ids"] for encoding in encodings)


def extended(tokenizer: Any, extension: Extension, fingerprint: str) -> Any:
    """Returns a new tokenizer, loaded from files as a saved model's will be. `fingerprint` names the given one."""

    def write(folder: Path) -> None:
        tokenizer.save_pretrained(folder)
        if tokenizer.is_fast:
            _extend_tokenizer_json(folder / "tokenizer.json", extension)
        else:
            _extend_marian(folder, extension)

    folder = cache.built_once("tokenizers", digest(fingerprint, extension), write)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _extend_tokenizer_json(path: Path, extension: Extension) -> None:
    rules = json.loads(path.read_text(encoding="utf-8"))
    vocabulary = rules["model"]["vocab"]
    # The library numbers added tokens, such as language tags, after the model's. They keep their ids by joining it.
    added_tokens = sorted(rules["added_tokens"], key=lambda token: token["id"])
    outside = [token["content"] for token in added_tokens if token["id"] >= len(vocabulary)]
    pieces = dict.fromkeys([*outside, *extension.added])
    if rules["model"]["type"] == "Unigram":
        known = {piece for piece, _ in vocabulary}
        score = min(score for _, score in vocabulary) - _UNKNOWN_PENALTY
        vocabulary += [[piece, score] for piece in pieces if piece not in known]
    else:
        _append(vocabulary, pieces)
    for step in _compiled_steps(rules):
        character_map = _without(base64.b64decode(step["precompiled_charsmap"]), extension.protected)
        step["precompiled_charsmap"] = base64.b64encode(character_map).decode()
    path.write_text(json.dumps(rules), encoding="utf-8")


def _extend_marian(folder: Path, extension: Extension) -> None:
    """Extends Marian's files: a SentencePiece model for each side, and one `vocab.json` for both."""
    vocabulary = json.loads((folder / "vocab.json").read_text(encoding="utf-8"))
    _append(vocabulary, extension.added)
    (folder / "vocab.json").write_text(json.dumps(vocabulary), encoding="utf-8")
    for path in (folder / "source.spm", folder / "target.spm"):
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
        known = {entry.piece for entry in model.pieces}
        score = min(entry.score for entry in model.pieces) - _UNKNOWN_PENALTY
        for character in extension.added:
            if character not in known:
                model.pieces.add(piece=character, score=score)
        normalizer = model.normalizer_spec
        normalizer.precompiled_charsmap = _without(normalizer.precompiled_charsmap, extension.protected)
        path.write_bytes(model.SerializeToString())


def _append(vocabulary: dict[str, int], pieces: Iterable[str]) -> None:
    first_id = max(vocabulary.values()) + 1
    new_pieces = [piece for piece in pieces if piece not in vocabulary]
    vocabulary.update({piece: first_id + index for index, piece in enumerate(new_pieces)})


def _without(character_map: bytes, protected: str) -> bytes:
    """Compiles a normalizer's rules again, leaving out those that read a protected character."""
    if not (character_map and protected):
        return character_map
    sentencepiece.set_min_log_level(2)
    spec = sentencepiece_model_pb2.NormalizerSpec(precompiled_charsmap=character_map)
    left_alone = set(protected)
    rules = sentencepiece.SentencePieceNormalizer(normalizer_spec=spec).Decompile()
    kept_rules = [rule for rule in rules if left_alone.isdisjoint(rule[0])]
    normalizer = sentencepiece.SentencePieceNormalizer(norm_map=kept_rules)
    spec.ParseFromString(normalizer.serialized_normalizer_spec())
    return bytes(spec.precompiled_charsmap)
