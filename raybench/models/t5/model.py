"""A pretrained network of the library's, with its tokenizer."""

import hashlib
import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig
from transformers.cache_utils import DynamicCache, StaticCache

from raybench.corpora.dataset import Dataset
from raybench.digests import digest
from raybench.errors import BadSpec, first_line
from raybench.models import vetting
from raybench.models.contract import Ids, Padded, Seq2Seq, Stepper
from raybench.models.loss import IGNORED, cross_entropy
from raybench.models.t5 import packed
from raybench.models.t5.steppers import FixedCache, LibraryStepper, PackedStepper
from raybench.spec.model import T5, Generate

_CACHE_STEP = 32  # tokens. Limits that differ by a little, as those of two seeds do, then share a compiled program
_DROPOUTS = ("dropout_rate", "dropout", "attention_dropout", "activation_dropout")


class Pretrained(Seq2Seq):
    loss_per_sentence = False

    def __init__(self, spec: T5, network: Any, tokenizer: Any, prefix: str) -> None:
        super().__init__()
        self.spec, self.network, self.tokenizer, self.prefix = spec, network, tokenizer, prefix
        self.vocabulary_size = network.get_output_embeddings().out_features
        self._positions = getattr(network.config, "max_position_embeddings", None) or 10**9
        self.most_tokens = min(spec.max_source_tokens, self._positions), min(spec.max_target_tokens, self._positions)
        self.token_count, self.unknown = max(len(tokenizer), self.vocabulary_size), tokenizer.unk_token_id
        self.padding = tokenizer.pad_token_id
        self._initial: list[Tensor] | None = None
        self.packs = packed.knows(network)
        self._prompt = self._decoder_prompt()
        # A model may ship with beams, a minimum length or a ban on repeats. Only the spec decides those.
        network.generation_config = GenerationConfig(
            decoder_start_token_id=self._prompt[0],
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.pad_token_id,
        )

    @classmethod
    def create(cls, spec: dict[str, object], dataset: Dataset, *, weights: bool = True) -> Self:
        section = T5.model_validate(spec)
        network, tokenizer = _open(section, section.pretrained, weights)
        usual = dataset.t5_prefix if "t5" in network.config.model_type else ""
        return cls(section, network, tokenizer, usual if dataset.prefix is None else dataset.prefix)

    def fingerprint(self) -> str:
        sha = hashlib.sha256()
        for _, parameter in sorted(self.named_parameters()):
            sha.update(parameter.detach().cpu().contiguous().numpy().data)
        return sha.hexdigest()[:16]

    def _decoder_prompt(self) -> Ids:
        """What the decoder has read before a target's first word: the start token, and BART's <s> or a language tag."""
        labels = self.encode_targets(["a"])[0]
        marks = set(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}
        first_word = next((index for index, token in enumerate(labels) if token not in marks), 0)
        prompt: Ids = self._shift(torch.tensor([labels]))[0, : first_word + 1].tolist()
        return prompt

    def _shift(self, labels: Tensor) -> Tensor:
        if hasattr(self.network, "prepare_decoder_input_ids_from_labels"):
            shifted: Tensor = self.network.prepare_decoder_input_ids_from_labels(labels=labels)
            return shifted
        shifted = functional.pad(labels[:, :-1], (1, 0), value=self.network.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self.tokenizer.pad_token_id)

    @property
    def output_weight(self) -> Tensor:
        weight: Tensor = self.network.get_output_embeddings().weight
        return weight

    @cached_property
    def tokenization(self) -> str:
        # The rules are known by what they make of awkward text: their files differ from one kind to the next.
        awkward = ["Ça, c'est  ﬁni! İ 你好\tPŘÍLIŠ 3.14"]
        ids = [self.encode_sources(awkward), self.encode_targets(awkward)]
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) if self.tokenizer.is_fast else {}
        words = [rules.get(part) for part in ("model", "normalizer", "pre_tokenizer")], self.tokenizer.get_vocab()
        return digest(transformers.__version__, words, ids, self.prefix, self.most_tokens)

    def encode_sources(self, texts: list[str]) -> list[Ids]:
        return self._encode(self.most_tokens[0], text=[self.prefix + text for text in texts])

    def encode_targets(self, texts: list[str]) -> list[Ids]:
        return self._encode(self.most_tokens[1], text_target=texts)

    def _encode(self, most: int, **texts: list[str]) -> list[Ids]:
        return list(self.tokenizer(**texts, truncation=True, max_length=most, return_attention_mask=False)["input_ids"])

    def decode(self, ids: Ids) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True)).strip()

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        if self._initial is None:
            self._initial = [parameter.to("cpu", copy=True) for parameter in self.parameters()]
        # The first time too, so that on a device that compiles the second trial is like the first.
        for parameter, initial in zip(self.parameters(), self._initial, strict=True):
            parameter.copy_(initial)

    def _inputs(self, source: Padded) -> dict[str, Tensor]:
        ids = source.ids.masked_fill(~source.mask, self.tokenizer.pad_token_id)
        if not ids.is_cpu and self.network.config._attn_implementation == "sdpa":
            # Given a mask in any other form, the library waits for the device to learn whether it hides anything.
            return {"input_ids": ids, "attention_mask": source.mask[:, None, None]}
        return {"input_ids": ids, "attention_mask": source.mask.long()}

    @property
    def _packed(self) -> bool:
        suits = self.packs and self.output_weight.is_cpu and not self.fixed_shapes
        return suits and packed.knows(self.network)  # a hook may have been added since, as in a debugger

    @property
    def micro_batch_overhead(self) -> int:
        return 2048 if self._packed else 64  # padding costs a packed batch next to nothing

    def loss(self, source: Padded, target: Padded, smoothing: float | Tensor = 0.0) -> Tensor:
        labels = target.ids.masked_fill(~target.mask, IGNORED)
        if self._packed:
            return packed.loss(self.network, source, self._shift(labels), target, float(smoothing))
        inputs = self._inputs(source)
        if self.fixed_shapes and inputs["attention_mask"].dim() == 4:  # or else BART makes a mask, and looks at it
            positions = torch.arange(labels.shape[1], device=labels.device)
            inputs["decoder_attention_mask"] = (positions <= positions[:, None])[None, None]
        logits = self.network(**inputs, decoder_input_ids=self._shift(labels), use_cache=False).logits
        return cross_entropy(logits, labels, smoothing)

    def _most_new(self, settings: Generate) -> int:
        assert settings.max_new_tokens is not None
        return min(settings.max_new_tokens, self._positions - len(self._prompt))

    def limits(self, source: Padded, settings: Generate) -> Tensor:
        return source.ids.new_full((len(source.ids),), self._most_new(settings))

    def stepper(self, source: Padded, settings: Generate) -> Stepper:
        cache, end = None, self.tokenizer.eos_token_id
        if self._packed:
            return PackedStepper(self.network, source, self._prompt, end, self._most_new(settings))
        if self.fixed_shapes:
            room = math.ceil((len(self._prompt) + self._most_new(settings)) / _CACHE_STEP) * _CACHE_STEP
            cache = FixedCache(StaticCache(self.network.config, room), DynamicCache())
        return LibraryStepper(self.network, self._inputs(source), self._prompt, end, cache)

    def save(self, folder: Path, settings: Generate) -> None:
        # The library knows tied weights by their memory, so they must share it on the host too.
        weights = self.network.state_dict(keep_vars=True)
        on_host = {tensor: tensor.detach().cpu() for tensor in set(weights.values())}
        self.network.save_pretrained(folder, state_dict={name: on_host[tensor] for name, tensor in weights.items()})
        self.tokenizer.save_pretrained(folder)
        # So that plain `generate` decodes as raybench did, and isn't cut at the library's 20 tokens.
        GenerationConfig(
            **self.network.generation_config.to_diff_dict(),
            forced_bos_token_id=self._prompt[1] if len(self._prompt) > 1 else None,
            max_new_tokens=(settings.max_new_tokens or 0) + len(self._prompt) - 1,
            **_nearest_in_transformers(settings),
        ).save_pretrained(folder)
        (folder / "prefix.json").write_text(json.dumps(self.prefix), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, spec: dict[str, object]) -> Self:
        section = T5.model_validate(spec)
        prefix = json.loads((folder / "prefix.json").read_text(encoding="utf-8"))
        return cls(section, *_open(section, str(folder), weights=True), prefix)


def _nearest_in_transformers(settings: Generate) -> dict[str, Any]:
    if settings.method == "sample":
        return {"do_sample": True, "temperature": settings.temperature, "top_k": 0}
    return {"num_beams": settings.width, "length_penalty": settings.length_penalty} if settings.width > 1 else {}


def _open(spec: T5, where: str, weights: bool) -> tuple[Any, Any]:
    vetting.check_folder(where)
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(where, trust_remote_code=False)
        if not config.is_encoder_decoder:
            raise BadSpec("model.pretrained", f"{where} is a {config.model_type} model, not an encoder-decoder one.")
        if spec.dropout is not None:
            config.update({name: spec.dropout for name in _DROPOUTS if hasattr(config, name)})
        tokenizer = AutoTokenizer.from_pretrained(where, trust_remote_code=False, **spec.tokenizer)
        if hasattr(tokenizer, "src_lang") and len(spec.tokenizer) < 2:
            raise BadSpec("model.tokenizer", f"{where} is multilingual. Give its own codes as src_lang and tgt_lang.")
        if not weights:
            with torch.device("meta"):
                return AutoModelForSeq2SeqLM.from_config(config, trust_remote_code=False), tokenizer
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # any weight that the checkpoint lacks is then the same on every worker
            # By default the library fetches compiled kernels from the hub, and refuses a device that has none, as XLA.
            no_code: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
            network = AutoModelForSeq2SeqLM.from_pretrained(where, config=config, dtype=torch.float32, **no_code)
            return network, tokenizer
    except (OSError, ValueError) as error:
        raise BadSpec(
            "model.pretrained",
            f"can't load {where!r}. Give a Hugging Face model's name, such as google-t5/t5-small, or its folder. "
            f"({first_line(error)})",
        ) from None
