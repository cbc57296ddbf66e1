"""A tiny encoder with random weights for BERTScore, and texts in its vocabulary."""

import torch
import transformers

from raybench.corpora import grammar

_TEXTS = list(dict.fromkeys(pair[1] for pair in grammar.generate()["train"][:30]))
OUTPUTS = [*_TEXTS[:5], " ".join(_TEXTS[:12])]  # the last is cut at the model's 48 positions
REFERENCES = [[_TEXTS[5], _TEXTS[6]], *([text] for text in _TEXTS[7:12])]


def save_bert(folder, tokenizer_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder, model_max_length=48)
    tokenizer.add_special_tokens({"cls_token": "<s>", "sep_token": "</s>"})
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), max_position_embeddings=48, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    return folder
