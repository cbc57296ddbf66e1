"""Tiny Hugging Face models with the tokenizer classes of published ones."""

import io
import json
from functools import cache

import sentencepiece
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

TEXT = [
    "translate English to German: the quick brown fox jumps over the lazy dog.",
    "die schöne Tür ist offen, ja? 1 2 5 m ... la porte est ouverte !",
]


@cache
def pieces():
    """A SentencePiece model with the usual NFKC normalizer. It has no Ö, Ä, < or braces."""
    content = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=content,
        vocab_size=70,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
    )
    return sentencepiece_model_pb2.ModelProto.FromString(content.getvalue())


def tokenizer_of(kind, folder, marian_tags):
    scored = [(entry.piece, entry.score) for entry in pieces().pieces[3:]]
    normalizer = {"_spm_precompiled_charsmap": pieces().normalizer_spec.precompiled_charsmap}
    if kind in ("t5", "flan"):
        vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored]
        return transformers.T5Tokenizer(vocabulary, extra_ids=2, clean_up_tokenization_spaces=True, **normalizer)
    scored = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")] + scored
    if kind == "mbart":
        return transformers.MBartTokenizer(scored, **normalizer)
    if kind == "mbart50":
        tags = transformers.models.mbart50.tokenization_mbart50.FAIRSEQ_LANGUAGE_CODES
        return transformers.MBart50Tokenizer(scored + [(tag, 0.0) for tag in tags], **normalizer)
    tokens = [piece for piece, _ in scored] + list(marian_tags if kind == "marian" else ())
    ids = {token: index for index, token in enumerate(tokens)}
    if kind == "nllb":
        return transformers.NllbTokenizer(ids, merges=[], **normalizer)
    vocabulary, model = folder / "vocabulary", folder / "pieces"
    vocabulary.write_text(json.dumps(ids))
    model.write_bytes(pieces().SerializeToString())
    if kind == "m2m100":
        tags = transformers.models.m2m_100.tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]
        tokens = [f"__{tag}__" for tag in tags]
        return transformers.M2M100Tokenizer(str(vocabulary), str(model), additional_special_tokens=tokens)
    return transformers.MarianTokenizer(str(model), str(model), str(vocabulary))


def save_model(folder, kind, marian_tags=(">>deu<<", ">>fra<<")):
    """`flan` is a T5 whose output layer is not tied. Both have two spare rows."""
    folder.mkdir()
    tokenizer = tokenizer_of(kind, folder, marian_tags)
    shared = {"d_model": 32, "pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    if kind in ("t5", "flan"):
        sizes = {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": len(tokenizer) + 2}
        config = transformers.T5Config(**shared, **sizes, decoder_start_token_id=0, tie_word_embeddings=kind == "t5")
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32, "layerdrop": 0.0}
        sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
        config = transformers.AutoConfig.for_model(
            {"nllb": "m2m_100", "m2m100": "m2m_100", "mbart50": "mbart"}.get(kind, kind),
            **shared,
            **sides,
            vocab_size=max(tokenizer.get_vocab().values()) + 1,
            decoder_start_token_id=tokenizer.pad_token_id if kind == "marian" else tokenizer.eos_token_id,
            max_position_embeddings=64,
            init_std=0.1,
        )
    torch.manual_seed(0)
    network = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if kind == "flan":
        network.lm_head.weight = torch.nn.Parameter(torch.randn_like(network.lm_head.weight))
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_corpus(folder, **sides):
    """Writes the same lines to every split, and returns the spec's data section. The first language is the source."""
    folder.mkdir()
    for split in ("train", "valid", "test"):
        for language, lines in sides.items():
            (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n", "utf-8")
    source, *targets = sides
    return {"path": str(folder), "source": source, "target": targets, "overlap": "keep"}
