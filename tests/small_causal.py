"""Tiny causal models with random weights, and tokenizers of the two usual kinds."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from raybench.corpora import grammar

# Like Llama 3's, it writes the start token itself, and ends a turn with another token than the tokenizer's end.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
_LLAMA = _SIZES | {"intermediate_size": 24, "num_key_value_heads": 1}
SETTINGS = {
    "gpt2": _SIZES,
    "llama": _LLAMA,
    "granite": _LLAMA | {"logits_scaling": 0.25},
    "gemma3_text": _LLAMA | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "mistral": _LLAMA | {"sliding_window": 9},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "bert": _SIZES | {"intermediate_size": 24},
}


@cache
def _trained(pieces):
    texts = [side for pair in grammar.generate()["train"][:200] for side in pair[:2]]
    texts += ["Translate from English to German:\n\nEnglish: user assistant system\nGerman: :\n\n"] * 50
    if pieces == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        special, alphabet = ["<|endoftext|>"], pre_tokenizers.ByteLevel.alphabet()
    else:  # as SentencePiece, it puts a space before a text's first word
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
        )
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        special, alphabet = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>"], list(map(chr, range(33, 127)))
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend.to_str()


def byte_tokenizer():
    """GPT-2's kind: its one special token ends a text and pads, and it has no chat template."""
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "<|endoftext|>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained("bytes")), **names)


def chat_tokenizer(template=CHAT_TEMPLATE):
    """Llama's kind: it adds a start token, and has no padding token."""
    backend = Tokenizer.from_str(_trained("words"))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
    )


def save_causal(folder, kind, tokenizer=None):
    """Saves a model of one of the kinds in SETTINGS. Its weights are large enough for a mistake to show."""
    tokenizer = tokenizer or (chat_tokenizer() if kind == "llama" else byte_tokenizer())
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), initializer_range=0.2, **ids, **SETTINGS[kind]
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
