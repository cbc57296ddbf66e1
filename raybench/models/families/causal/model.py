"""A pretrained causal language model, which reads a prompt and is trained to continue it with the target."""

import copy
import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import transformers
from torch import Tensor
from transformers import GenerationConfig

from raybench.corpora.dataset import Dataset, Direction
from raybench.corpora.store import system_message
from raybench.digests import digest
from raybench.errors import BadSpec
from raybench.fast_paths import is_turned_off
from raybench.models.contract import Ids, PackedBatch, Padded, Stepper
from raybench.models.decoding import nearest_in_transformers
from raybench.models.families.causal import losses, templates
from raybench.models.families.causal.checks import FastPaths, cache_name, fast_paths_of, packing_name
from raybench.models.families.causal.config import CausalConfig
from raybench.models.families.causal.loading import open_pretrained
from raybench.models.families.causal.prompts import PromptEncoder, Prompts, prompts_for, uses_chat_template
from raybench.models.families.causal.steppers import CachedStepper
from raybench.models.from_pretrained import FromPretrained, tokenizer_fingerprint
from raybench.spec.model import Generate

_CACHE_STEP = 32  # tokens. Limits that differ by a little, as those of two seeds do, then share a compiled program
_PROMPT_FILE = "prompt.json"


class CausalModel(FromPretrained):
    """Wraps a causal model of transformers. A source's ids are its whole prompt.

    There is no start token: the prompt's last token predicts the target's first, and `previous[:, 0]` is ignored.
    """

    config: CausalConfig

    def __init__(self, config: CausalConfig, network: Any, tokenizer: Any, prompts: Prompts) -> None:
        chat = uses_chat_template(config, tokenizer)
        encoders = {prefix: PromptEncoder(tokenizer, text, chat=chat) for prefix, text in prompts.templates.items()}
        prefix, encoder = next(iter(encoders.items()))
        if encoder.end is None:
            raise BadSpec("model.pretrained", "its tokenizer has no end token. Set eos_token in tokenizer_config.json.")
        super().__init__(config, len(network.get_output_embeddings().weight), encoder.end, encoder.end)
        self.network = network
        self.tokenizer = tokenizer
        self.prompts = prompts if config.system is None else prompts._replace(system=config.system)
        self._encoders = encoders
        self._prefix = prefix  # of the selected direction
        self._max_positions = _max_positions(network.config.get_text_config())
        self.most_tokens = _most_tokens(config, self._max_positions)
        for each in encoders.values():
            each.check_room(self.prompts.system, self.most_tokens[0])
        self.token_count = max(len(tokenizer), self.vocabulary_size)
        # A tokenizer that reads bytes lacks nothing, and may give the name of "unknown" to its start or end token.
        has_unknown = tokenizer.unk_token_id not in (self.end, tokenizer.eos_token_id, tokenizer.bos_token_id)
        self.unknown = tokenizer.unk_token_id if has_unknown else None
        self.padding = self.end if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.fast_paths = FastPaths() if network.device.type == "meta" else fast_paths_of(network)
        # A model may ship with sampling or a penalty on repeats. Only the spec decides those.
        network.generation_config = GenerationConfig(eos_token_id=self.end, pad_token_id=self.padding)

    @classmethod
    def create(cls, config: CausalConfig, dataset: Dataset, *, weights: bool = True) -> Self:
        network, tokenizer = open_pretrained(config, config.weights_name, weights=weights)
        return cls(config, network, tokenizer, prompts_for(config, dataset, chat=uses_chat_template(config, tokenizer)))

    def select_direction(self, direction: Direction) -> None:
        self._prefix = direction.prefix

    @property
    def _encoder(self) -> PromptEncoder:
        return self._encoders[self._prefix]

    @cached_property
    def _tokenizer_fingerprint(self) -> str:
        return tokenizer_fingerprint(self.tokenizer)

    @property
    def tokenization(self) -> str:
        code = Path(__file__).with_name("prompts.py").read_bytes().hex()
        system = self.prompts.system, self.config.reads_system_messages
        probe = self.encode_sources(["a"]), self.encode_targets(["a"])  # shows the start and end tokens
        exchanges = list(self._encoder.exchanges.values())
        return digest(code, self._tokenizer_fingerprint, exchanges, self._prefix, system, probe, self.most_tokens)

    def encode_sources(self, texts: list[str]) -> list[Ids]:
        own = [system_message(text) if self.config.reads_system_messages else "" for text in texts]
        systems = [system or self.prompts.system for system in own]
        sources = [text.removeprefix(self._prefix) for text in texts]
        return self._encoder.encode_prompts(sources, systems, self.most_tokens[0])

    def encode_targets(self, texts: list[str]) -> list[Ids]:
        return self._encoder.encode_targets(texts, self.most_tokens[1])

    def decode(self, ids: Ids) -> str:
        written = [token for token in ids if token == self.unknown or token not in self._encoder.special_ids]
        return str(self.tokenizer.decode(written, clean_up_tokenization_spaces=False)).strip()

    def _packs(self, tokens: int) -> bool:
        """Tells whether examples of up to this length are packed."""
        suitable = self.fast_paths.packing and self.output_weight.is_cpu and not self.fixed_shapes
        suitable = suitable and not is_turned_off(packing_name(self.network))
        recomputes = self.training and self.network.is_activation_checkpointing  # which would happen outside `packing`
        return suitable and not recomputes and losses.attends_to_all_before(self.network, tokens)

    @property
    def micro_batch_overhead(self) -> int:
        return 2048 if self._packs(sum(self.most_tokens)) else 64  # padding costs a packed batch nothing

    @property
    def enough_micro_batch_tokens(self) -> int | None:
        return 1024 if self.output_weight.is_cpu else None

    def forward(self, source: Padded, previous: Tensor) -> Tensor:
        return losses.target_logits(self.network, source, previous)

    def loss(self, source: Padded, target: Padded, smoothing: float | Tensor = 0.0) -> Tensor:
        if self._packs(source.ids.shape[1] + target.ids.shape[1]):
            fused = self.fast_paths.fused_output
            return losses.packed_loss(self.network, source, target, float(smoothing), fused=fused)
        return super().loss(source, target, smoothing)

    def why_not_packed(self, longest: int) -> str | None:
        if self.overrides_loss_of(CausalModel):
            return super().why_not_packed(longest)
        if not (self.fast_paths.packing and losses.takes_masks(self.network, longest)):
            return f"a mask can't keep the examples of a {self.network.config.model_type} model apart"
        return None

    def forward_packed(self, batch: PackedBatch) -> Tensor:
        return losses.shared_row_logits(self.network, batch)

    def _max_new_tokens(self, settings: Generate) -> int:
        return settings.max_new_tokens or self.most_tokens[1]

    @property
    def _uses_cache(self) -> bool:
        return not is_turned_off(cache_name(self.network)) and self.fast_paths.cache

    def limits(self, source: Padded, settings: Generate) -> Tensor:
        # Without a cache, each row is as long as the longest prompt and the output together.
        lengths = source.mask.sum(1).clamp(min=0 if self._uses_cache else self.most_tokens[0])
        return (self._max_positions - lengths).clamp(max=self._max_new_tokens(settings))

    def preceding_tokens(self, source: Padded) -> list[Ids]:
        return [ids[:length] for ids, length in zip(source.ids.tolist(), source.mask.sum(1).tolist(), strict=True)]

    def stepper(self, source: Padded, settings: Generate) -> Stepper:
        if not self._uses_cache:
            return super().stepper(source, settings)
        fixed_length = None
        if self.fixed_shapes:
            fixed_length = source.ids.shape[1] + math.ceil(self._max_new_tokens(settings) / _CACHE_STEP) * _CACHE_STEP
        return CachedStepper(self.network, source, self.end, self._max_positions, fixed_length)

    def save(self, folder: Path, settings: Generate) -> None:
        self.save_network(folder)
        self._save_tokenizer(folder)
        GenerationConfig(
            **self.network.generation_config.to_diff_dict(),
            max_new_tokens=self._max_new_tokens(settings),
            **nearest_in_transformers(settings),
        ).save_pretrained(folder)
        prompts = json.dumps(self.prompts._asdict(), indent=2, ensure_ascii=False)
        (folder / _PROMPT_FILE).write_text(prompts + "\n", encoding="utf-8")

    def _save_tokenizer(self, folder: Path) -> None:
        """Saves a copy whose settings let plain transformers decode a batch as raybench did."""
        tokenizer = copy.deepcopy(self.tokenizer)
        settings = {"padding_side": "left", "clean_up_tokenization_spaces": False}
        for name, value in settings.items():
            setattr(tokenizer, name, value)
        tokenizer.init_kwargs.update(settings)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.padding)
        if not self.config.chat_template:
            tokenizer.chat_template = None
        tokenizer.save_pretrained(folder)

    @classmethod
    def load(cls, folder: Path, config: CausalConfig) -> Self:
        prompts = Prompts(**json.loads((folder / _PROMPT_FILE).read_bytes()))
        for template in prompts.templates.values():
            templates.fields_of(template)  # the file may be anybody's, and `format` can do more than fill in a text
        network, tokenizer = open_pretrained(config, str(folder), weights=True)
        return cls(config, network, tokenizer, prompts)


def _max_positions(config: transformers.PreTrainedConfig) -> int:
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return stated if stated and stated > 0 else 10**9


def _most_tokens(config: CausalConfig, positions: int) -> tuple[int, int]:
    """Returns the limits of a prompt and a target, which share the positions. A limit at its default gives way."""
    source, target = config.max_source_tokens, config.max_target_tokens
    if source + target <= positions:
        return source, target
    stated = config.model_dump(exclude_defaults=True).keys() & {"max_source_tokens", "max_target_tokens"}
    if not stated:
        return positions - positions // 2, positions // 2
    if stated == {"max_source_tokens"} and source + 4 <= positions:
        return source, positions - source
    if stated == {"max_target_tokens"} and target + 4 <= positions:
        return positions - target, target
    raise BadSpec(
        f"model.{min(stated)}",
        f"the model reads {positions:,} tokens at most, which the prompt ({source:,}) and the target ({target:,}) "
        "must share. Lower model.max_source_tokens or model.max_target_tokens.",
    )
