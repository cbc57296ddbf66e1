"""Opens causal models for the tests, in raybench and in plain transformers."""

import torch
import transformers
from helpers import model_and_recipe

from raybench.models import decoding

PLAIN_PROMPT = "Translate from English to German.\n\nEnglish: {}\nGerman:"
CHAT_PROMPT = "Translate from English to German:\n\n{}"
PAIRS = [("The dog sees a cat.", "Der Hund sieht eine Katze."), ("A man.", "Ein Mann."), ("The old cat sleeps", "Ja")]


def section(folder, **keys):
    return {"family": "causal", "pretrained": str(folder), **keys}


def open_model(folder, overrides=None, **keys):
    return model_and_recipe({"model": section(folder, **keys)} | (overrides or {}))[0].model.eval()


decode = torch.no_grad()(decoding.generate)


def text_of(model, ids):
    return model.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def plain_texts(tokenizer, source, target):
    """Returns the prompt's ids and the whole text's, tokenized in one piece as the library's users do."""
    if not tokenizer.chat_template:
        prompt = PLAIN_PROMPT.format(source)
        return tokenizer(prompt).input_ids, tokenizer(f"{prompt} {target}{tokenizer.eos_token}").input_ids
    question = [{"role": "user", "content": CHAT_PROMPT.format(source)}]
    whole = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": target}]).input_ids
    return tokenizer.apply_chat_template(question, add_generation_prompt=True).input_ids, whole[:-1]  # a line break


def plain_model(folder):
    return (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
