"""Turns sources into prompts and targets into their continuations, as token ids.

The two are tokenized apart. So no token straddles the edge of the loss, and a prompt has the same ids in training as in
decoding.
"""

import re
from itertools import takewhile
from typing import Any, NamedTuple

import jinja2

from raybench.corpora import languages
from raybench.corpora.dataset import Dataset, Direction
from raybench.errors import BadSpec, first_line
from raybench.models.contract import Ids
from raybench.models.families.causal import templates
from raybench.models.families.causal.config import CausalConfig

# These stand for users' texts while the templates are rendered, so that no template ever reads such a text.
_SYSTEM, _SOURCE, _TARGET = "raybench0system0", "raybench0source0", "raybench0target0"
_SLOT = re.compile(f"({_SYSTEM}|{_SOURCE})")
# A target is tokenized behind this, since SentencePiece would put a space before a text's first word.
_BEFORE_TARGET = "a\n"


class Prompts(NamedTuple):
    """What a model is told. It is saved with the model."""

    templates: dict[str, str]  # by their direction's prefix. Each has `{source}` as its only placeholder
    system: str  # the system message for a source that has none of its own


def uses_chat_template(config: CausalConfig, tokenizer: Any) -> bool:
    return config.chat_template and bool(tokenizer.chat_template)


def prompts_for(config: CausalConfig, dataset: Dataset, *, chat: bool) -> Prompts:
    """Returns each direction's prompt. Raises BadSpec if the spec's template doesn't suit the corpus."""
    corpus_system = dataset.splits["train"].usual_system_message() if config.reads_system_messages else ""
    found = {}
    for direction in dataset.directions:
        names = _language_names(direction)
        template = config.prompt or templates.default(dataset.task, names, chat=chat)
        if not config.prompt and chat and corpus_system and len(dataset.directions) == 1:
            template = "{source}"  # the corpus's chats say themselves what to do
        missing = [name for name in templates.fields_of(template) if name not in (templates.SOURCE, *names)]
        if missing:
            raise BadSpec(
                "model.prompt",
                f"it has {{{missing[0]}}}, and the corpus doesn't name that language. Write the language into the "
                "prompt, or give data.source and data.target as languages.",
            )
        found[direction.prefix] = templates.with_languages(template, names, dataset.prefix or "")
    prompts_and_targets = {(found[direction.prefix], direction.tags[1]) for direction in dataset.directions}
    if len(prompts_and_targets) > len(set(found.values())):
        raise BadSpec("model.prompt", "the corpus has several target languages. Put {target_language} in the prompt.")
    return Prompts(found, corpus_system)


def _language_names(direction: Direction) -> dict[str, str]:
    sides = (direction.source, direction.source_variant), (direction.target, direction.target_variant)
    names = {}
    for placeholder, (code, variant) in zip(templates.LANGUAGES, sides, strict=True):
        language = languages.identify(code or "")
        if language:
            names[placeholder] = f"{language.name} ({variant})" if variant else language.name
    return names


class PromptEncoder:
    """Tokenizes for one prompt. A special token's name is that token in a template, and text in a user's text."""

    def __init__(self, tokenizer: Any, template: str, *, chat: bool) -> None:
        self._tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special |= set(tokenizer.all_special_tokens)
        self.special_ids = set(tokenizer.convert_tokens_to_ids(list(special)))
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})")

        message = template.format(source=_SOURCE)
        # Each is a whole exchange. The key says whether it has a system message.
        self.exchanges = {
            has_system: self._chat(message, has_system) if chat else self._plain(message, has_system)
            for has_system in (False, True)
        }
        before, _, after = self.exchanges[False].partition(_TARGET)
        # A word's token begins with its space, so a space that ends the prompt belongs to the target.
        self._space = before[len(before.rstrip(" ")) :]
        end_of_turn = self._special.search(after)
        self.end: int = tokenizer.convert_tokens_to_ids(end_of_turn[0]) if end_of_turn else tokenizer.eos_token_id
        self._start = [] if chat else self._start_tokens(before)

    def _plain(self, message: str, has_system: bool) -> str:
        ends_open = message[-1].isspace() or not self._special.split(message)[-1]
        return (f"{_SYSTEM}\n\n" if has_system else "") + message + ("" if ends_open else " ") + _TARGET

    def _chat(self, message: str, has_system: bool) -> str:
        if has_system:
            try:
                exchange = self._rendered(system=_SYSTEM, user=message, assistant=_TARGET)
            except BadSpec:
                exchange = ""
            if _SYSTEM in exchange:
                return exchange
            message = f"{_SYSTEM}\n\n{message}"  # the template refuses that role, as Gemma 2's does, or drops it
        return self._rendered(user=message, assistant=_TARGET)

    def _rendered(self, **contents: str) -> str:
        remedy = "To do without it, set model.chat_template: false."
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        try:
            exchange: str = self._tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=False)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadSpec("model.pretrained", f"its chat template fails ({first_line(error)}). {remedy}") from None
        before, target, _ = exchange.partition(_TARGET)
        if not target or before.count(_SOURCE) != 1:
            raise BadSpec("model.pretrained", f"its chat template doesn't write a question and its answer. {remedy}")
        return exchange

    def _start_tokens(self, prompt: str) -> Ids:
        """Returns the tokens that the tokenizer puts before a text, unless the prompt starts with them itself."""
        with_special: Ids = self._tokenizer("a")["input_ids"]
        bare, prompt_ids = self._encode(["a", prompt])
        start = with_special[: with_special.index(bare[0])]
        return [] if prompt_ids[: len(start)] == start else start

    def _encode(self, texts: list[str], *, as_text: bool = False) -> list[Ids]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, split_special_tokens=as_text, **options)["input_ids"]) if texts else []

    def encode_prompts(self, sources: list[str], systems: list[str], most: int) -> list[Ids]:
        """Returns each source's prompt, in at most `most` ids. A source is cut at its end, and the rest stays whole."""
        prompts = self._whole_prompts([source.strip() for source in sources], systems)
        rows = zip(prompts, systems, strict=True)
        return [ids if len(ids) <= most else self._cut(ids, system, most) for ids, system in rows]

    def _whole_prompts(self, sources: list[str], systems: list[str]) -> list[Ids]:
        parts = {key: _SLOT.split(text.partition(_TARGET)[0].rstrip(" ")) for key, text in self.exchanges.items()}
        texts = [{_SOURCE: source, _SYSTEM: system} for source, system in zip(sources, systems, strict=True)]
        rows = self._encode(["".join(own.get(part, part) for part in parts[bool(own[_SYSTEM])]) for own in texts])
        for index, own in enumerate(texts):
            if any(map(self._special.search, own.values())):
                rows[index] = self._with_special_strings(parts[bool(own[_SYSTEM])], own)
        return [self._start + ids or [self.end] for ids in rows]

    def _with_special_strings(self, parts: list[str], texts: dict[str, str]) -> Ids:
        """Tokenizes a prompt whose source or system message spells a special token."""
        ids: Ids = []
        for index, piece in enumerate(self._special.split("".join(parts))):  # text and special tokens alternate
            filled = "".join(texts.get(part, part) for part in _SLOT.split(piece))
            ids += self._encode([filled], as_text=index % 2 == 0)[0]
        return ids

    def _cut(self, ids: Ids, system: str, most: int) -> Ids:
        ending = self.check_room(system, most)
        return ids[: most - len(ending)] + ending

    def check_room(self, system: str, most: int) -> Ids:
        """Raises BadSpec unless `most` ids leave room for a source. Returns the ids that follow the source."""
        one, other = self._whole_prompts(["a", "the"], [system, system])
        if len(one) >= most:
            what = "the prompt and a system message take" if system else "the prompt takes"
            raise BadSpec(
                "model.max_source_tokens",
                f"{what} {len(one)} of its {most} tokens, which leaves no room for a source. Raise it.",
            )
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False)))
        return one[len(one) - len(shared) :]

    def encode_targets(self, texts: list[str], most: int) -> list[Ids]:
        """Returns the ids that continue a prompt with each text: at most `most`, of which the last is the end token."""
        context, *rows = self._encode(
            [_BEFORE_TARGET, *(_BEFORE_TARGET + self._space + text for text in texts)], as_text=True
        )
        targets = []
        for text, ids in zip(texts, rows, strict=True):
            stands_apart = ids[: len(context)] == context
            own = ids[len(context) :] if stands_apart else self._encode([self._space + text], as_text=True)[0]
            targets.append([*own[: most - 1], self.end])
        return targets
