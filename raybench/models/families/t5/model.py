"""A pretrained Hugging Face encoder-decoder, with its tokenizer."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers import GenerationConfig

from raybench.corpora.dataset import Dataset, Direction
from raybench.digests import digest
from raybench.models.contract import IGNORED, Ids, PackedBatch, Padded, Stepper
from raybench.models.decoding import nearest_in_transformers
from raybench.models.families.t5 import characters, packed, shared_rows
from raybench.models.families.t5.config import HuggingFaceConfig
from raybench.models.families.t5.embeddings import add_embeddings
from raybench.models.families.t5.language_tags import Tags, tags_for
from raybench.models.families.t5.loading import open_pretrained
from raybench.models.families.t5.steppers import LibraryStepper, PackedStepper, fixed_cache, packed_stepper_works
from raybench.models.from_pretrained import FromPretrained, tokenizer_fingerprint, weights_fingerprint
from raybench.spec.model import Generate

UNKNOWN_MARK = "⁇"  # how an output shows the unknown token, as in SentencePiece

_CACHE_STEP = 32  # tokens. Limits that differ by a little, as those of two seeds do, then share a compiled program
_TAGS_FILE = "language_tags.json"


class HuggingFaceSeq2Seq(FromPretrained):
    """Wraps a model of transformers. T5 itself takes a faster path on a CPU: see packed.py."""

    config: HuggingFaceConfig

    def __init__(
        self, config: HuggingFaceConfig, network: Any, tokenizer: Any, prefix: str, tags: dict[str, Tags] | None = None
    ) -> None:
        """`prefix` is put before each source. `tags` holds a multilingual model's tags, by their direction's prefix."""
        vocabulary_size = network.get_output_embeddings().out_features
        start = getattr(network.config, "decoder_start_token_id", 0)  # `_use_tags` sets the one that is really used
        super().__init__(config, vocabulary_size, start, tokenizer.eos_token_id)
        self.network = network
        self.tokenizer = tokenizer
        self.prefix = prefix
        self._max_positions = getattr(network.config, "max_position_embeddings", None) or 10**9
        self.most_tokens = (
            min(config.max_source_tokens, self._max_positions),
            min(config.max_target_tokens, self._max_positions),
        )
        self.token_count = max(len(tokenizer), self.vocabulary_size)
        self.unknown = tokenizer.unk_token_id
        self.padding = tokenizer.pad_token_id
        # Marian's sinusoidal positions come out of loading as trainable, though they are never saved.
        for name, parameter in network.named_parameters():
            if name in (network._keys_to_ignore_on_save or ()):
                parameter.requires_grad = False
        self.packs = packed.supports(network)

        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        special |= {*tokenizer.all_special_ids, *getattr(tokenizer, "lang_code_to_id", {}).values()}
        self._special_ids = special - {self.unknown}
        self._tags = tags or {}
        self.takes_language_tags = bool(tags)
        self._select_first_direction()
        # A model may ship with beams, a minimum length or a ban on repeats. Only the spec decides those.
        network.generation_config = GenerationConfig(
            decoder_start_token_id=self._prompt[0],
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )

    @classmethod
    def create(cls, config: HuggingFaceConfig, dataset: Dataset, *, weights: bool = True) -> Self:
        network, tokenizer = open_pretrained(config, config.weights_name, weights=weights)
        task_prefix = dataset.t5_prefix if "t5" in network.config.model_type else ""
        prefix = task_prefix if dataset.prefix is None else dataset.prefix
        tags = tags_for(config, tokenizer, dataset, prefix)
        fingerprint = ""
        has_new_embeddings = False
        if config.add_characters and dataset.splits["train"] and not dataset.is_stand_in:
            found = characters.characters_in(dataset.splits["train"])
            extension = characters.extension_for(tokenizer, found._replace(source=found.source + prefix))
            if extension.added:
                fingerprint = weights_fingerprint(network) if weights else ""
                extended = characters.extended(tokenizer, extension, tokenizer_fingerprint(tokenizer))
                add_embeddings(network, tokenizer, extended, extension.added)
                tokenizer = extended
                has_new_embeddings = True
        model = cls(config, network, tokenizer, prefix, tags)
        model.pretrained_fingerprint = fingerprint
        model.has_new_embeddings = has_new_embeddings
        return model

    def changes_since_format_1(self, dataset: Dataset) -> list[str]:
        changes = []
        tags_were_given = len(self.config.tokenizer) == 2 or (dataset.prefix or "").startswith(">>")
        if self._tags and not (tags_were_given and len(dataset.directions) == 1):
            changes.append("A multilingual model now gets the tags of each direction's own languages.")
        if self.network.config.model_type == "marian":
            changes.append("Marian's sinusoidal positions are no longer trained, since a saved model lacks them.")
        return changes

    def select_direction(self, direction: Direction) -> None:
        if self._tags:
            self._use_tags(self._tags[direction.prefix], direction.prefix)

    def _select_first_direction(self) -> None:
        untagged = "", Tags(self.prefix)
        direction_prefix, tags = next(iter(self._tags.items()), untagged)
        self._use_tags(tags, direction_prefix)

    def _use_tags(self, tags: Tags, direction_prefix: str) -> None:
        """Selects a direction. Its tags replace `direction_prefix`, with which its sources start."""
        self._replaced_prefix = direction_prefix
        self._source_prefix = tags.prefix
        if tags.src_lang:
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = tags.src_lang, tags.tgt_lang
            self.tokenizer.init_kwargs.update(src_lang=tags.src_lang, tgt_lang=tags.tgt_lang)  # these are saved
        self._prompt = self._decoder_prompt()
        self.start = self._prompt[0]

    def _decoder_prompt(self) -> Ids:
        """Returns the ids before a target's first word: the start token, and BART's <s> or a language tag."""
        labels = self.encode_targets(["a"])[0]
        first_word = next((index for index, token in enumerate(labels) if token not in self._special_ids), 0)
        prompt: Ids = self._shift_labels(torch.tensor([labels]))[0, : first_word + 1].tolist()
        return prompt

    def _shift_labels(self, labels: Tensor) -> Tensor:
        """Returns the decoder's input ids for these labels, by the network's own rule."""
        # mBART starts from each row's last real token, and a filler row has none.
        first = labels[:, :1].masked_fill(labels[:, :1] == IGNORED, self.tokenizer.eos_token_id)
        labels = torch.cat([first, labels[:, 1:]], dim=1)
        if hasattr(self.network, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = self.network.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        shifted = functional.pad(labels[:, :-1], (1, 0), value=self.network.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.tokenizer.pad_token_id)

    @cached_property
    def _tokenizer_fingerprint(self) -> str:
        return tokenizer_fingerprint(self.tokenizer)

    @property
    def tokenization(self) -> str:
        # The other rules are known by what they make of awkward text: their files differ from one kind to the next.
        probe_texts = ["Ça, c'est  ﬁni! İ 你好\tPŘÍLIŠ 3.14"]
        ids = [self.encode_sources(probe_texts), self.encode_targets(probe_texts)]
        prefixes = self._replaced_prefix, self._source_prefix
        return digest(self._tokenizer_fingerprint, ids, prefixes, self.most_tokens)

    def encode_sources(self, texts: list[str]) -> list[Ids]:
        prefixed = [self._source_prefix + text.removeprefix(self._replaced_prefix) for text in texts]
        return self._encode(self.most_tokens[0], text=prefixed)

    def encode_targets(self, texts: list[str]) -> list[Ids]:
        return self._encode(self.most_tokens[1], text_target=texts)

    def _encode(self, most: int, **texts: list[str]) -> list[Ids]:
        return list(self.tokenizer(**texts, truncation=True, max_length=most, return_attention_mask=False)["input_ids"])

    def decode(self, ids: Ids) -> str:
        if self.config.clean_up_outputs:
            return str(self.tokenizer.decode(ids, skip_special_tokens=True)).strip()
        written = [token for token in ids if token not in self._special_ids]
        text = str(self.tokenizer.decode(written, clean_up_tokenization_spaces=False)).strip()
        return text.replace(self.tokenizer.unk_token, UNKNOWN_MARK) if self.unknown in written else text

    def _encoder_inputs(self, source: Padded) -> dict[str, Tensor]:
        ids = source.ids.masked_fill(~source.mask, self.tokenizer.pad_token_id)
        if not ids.is_cpu and self.network.config._attn_implementation == "sdpa":
            # Given a mask in any other form, the library waits for the device to learn whether it hides anything.
            return {"input_ids": ids, "attention_mask": source.mask[:, None, None]}
        return {"input_ids": ids, "attention_mask": source.mask.long()}

    @property
    def _can_pack(self) -> bool:
        suitable = self.packs and self.output_weight.is_cpu and not self.fixed_shapes
        return suitable and packed.supports(self.network)  # a hook may have been added since, as in a debugger

    @property
    def _packs_loss(self) -> bool:
        return self._can_pack and packed.loss_works()

    @property
    def micro_batch_overhead(self) -> int:
        return 2048 if self._packs_loss else 64  # padding costs a packed batch next to nothing

    def shift_right(self, target: Padded) -> Tensor:
        return self._shift_labels(target.ids.masked_fill(~target.mask, IGNORED))

    def forward(self, source: Padded, previous: Tensor) -> Tensor:
        inputs = self._encoder_inputs(source)
        # Without a mask for the decoder, BART makes one and reads its values, which a compiled program can't do.
        if self.fixed_shapes and inputs["attention_mask"].dim() == 4:
            positions = torch.arange(previous.shape[1], device=previous.device)
            inputs["decoder_attention_mask"] = (positions <= positions[:, None])[None, None]
        logits: Tensor = self.network(**inputs, decoder_input_ids=previous, use_cache=False).logits
        return logits

    def loss(self, source: Padded, target: Padded, smoothing: float | Tensor = 0.0) -> Tensor:
        if self._packs_loss:
            return packed.loss(self.network, source, self.shift_right(target), target, float(smoothing))
        return super().loss(source, target, smoothing)

    def why_not_packed(self, longest: int) -> str | None:
        if self.overrides_loss_of(HuggingFaceSeq2Seq):
            return super().why_not_packed(longest)
        return shared_rows.why_not(self.network)

    def forward_packed(self, batch: PackedBatch) -> Tensor:
        return shared_rows.logits(self.network, batch)

    def _max_new_tokens(self, settings: Generate) -> int:
        assert settings.max_new_tokens is not None
        return min(settings.max_new_tokens, self._max_positions - len(self._prompt))

    def limits(self, source: Padded, settings: Generate) -> Tensor:
        return source.ids.new_full((len(source.ids),), self._max_new_tokens(settings))

    def preceding_tokens(self, source: Padded) -> list[Ids]:
        return [self._prompt] * len(source.ids)

    def stepper(self, source: Padded, settings: Generate) -> Stepper:
        max_new_tokens = self._max_new_tokens(settings)
        if self._can_pack and packed_stepper_works():
            return PackedStepper(self.network, source, self._prompt, self.end, max_new_tokens)
        cache = None
        if self.fixed_shapes:
            length = math.ceil((len(self._prompt) + max_new_tokens) / _CACHE_STEP) * _CACHE_STEP
            cache = fixed_cache(self.network.config, length)
        return LibraryStepper(self.network, self._encoder_inputs(source), self._prompt, self.end, cache)

    def save(self, folder: Path, settings: Generate) -> None:
        self.save_network(folder)
        self._select_first_direction()
        self._save_tokenizer(folder)
        # These make transformers' `generate` decode as raybench did, and not stop at its default of 20 tokens.
        max_new_tokens = self._max_new_tokens(settings) if settings.max_new_tokens else 0
        GenerationConfig(
            **self.network.generation_config.to_diff_dict(),
            forced_bos_token_id=self._prompt[1] if len(self._prompt) > 1 else None,
            max_new_tokens=max_new_tokens + len(self._prompt) - 1,
            **nearest_in_transformers(settings, forced_tokens=len(self._prompt) - 1),
        ).save_pretrained(folder)
        prefix = self.prefix if len(self._tags) > 1 else self._source_prefix
        (folder / "prefix.json").write_text(json.dumps(prefix), encoding="utf-8")
        if self._tags:
            tags = {direction: own._asdict() for direction, own in self._tags.items()}
            (folder / _TAGS_FILE).write_text(json.dumps(tags, indent=2) + "\n", encoding="utf-8")

    def _save_tokenizer(self, folder: Path) -> None:
        """Saves it with settings under which plain transformers cuts sources, and decodes, as raybench did."""
        settings: dict[str, Any] = {"model_max_length": self.most_tokens[0]}
        if not self.config.clean_up_outputs:
            settings["clean_up_tokenization_spaces"] = False
        for name, value in settings.items():
            setattr(self.tokenizer, name, value)
        self.tokenizer.init_kwargs.update(settings)
        self.tokenizer.save_pretrained(folder)

    @classmethod
    def load(cls, folder: Path, config: HuggingFaceConfig) -> Self:
        prefix = json.loads((folder / "prefix.json").read_text(encoding="utf-8"))
        if not isinstance(prefix, str):
            raise ValueError("prefix.json holds no text")
        # Without this file, the tokenizer's own settings hold the one pair of tags that the model was trained with.
        stored = json.loads((folder / _TAGS_FILE).read_bytes()) if (folder / _TAGS_FILE).exists() else {}
        tags = {direction: Tags(**own) for direction, own in stored.items()}
        network, tokenizer = open_pretrained(config, str(folder), weights=True)
        return cls(config, network, tokenizer, prefix, tags)
