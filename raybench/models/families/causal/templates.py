"""Checks and chooses the template of `model.prompt`, and fills in each direction's languages."""

from string import Formatter

from raybench.errors import unknown

SOURCE = "source"
LANGUAGES = ("source_language", "target_language")

# For a model that continues a text, and for one that answers a chat's message.
_TRANSLATE = (
    "Translate from {source_language} to {target_language}.\n\n{source_language}: {source}\n{target_language}:",
    "Translate from {source_language} to {target_language}:\n\n{source}",
)
_TRANSLATE_TO = (
    "Translate to {target_language}.\n\nText: {source}\n{target_language}:",
    "Translate to {target_language}:\n\n{source}",
)
_TRANSLATE_UNNAMED = ("Translate the text.\n\nText: {source}\nTranslation:", "Translate this text:\n\n{source}")
_SUMMARIZE = ("Summarize the text.\n\n{source}\n\nSummary:", "Summarize this text:\n\n{source}")


def fields_of(template: str) -> list[str]:
    """Returns the names in a template's braces. Raises ValueError, with the remedy, unless it is a sound template."""
    as_text = "For a brace that is text, write {{ or }}"
    try:
        parts = [part for part in Formatter().parse(template) if part[1] is not None]
    except ValueError:
        raise ValueError(f"a brace has no partner. {as_text}") from None
    for _, name, format_spec, conversion in parts:
        if name not in (SOURCE, *LANGUAGES):
            raise ValueError(f"{unknown('placeholder', name, [SOURCE, *LANGUAGES])} {as_text}")
        if format_spec or conversion:
            raise ValueError(f"a placeholder takes no format. Write {{{name}}} alone")
    names = [str(name) for _, name, _, _ in parts]
    if names.count(SOURCE) != 1:
        raise ValueError("write {source} once, where the source's text belongs. The target follows the prompt's end")
    return names


def default(task: str, languages: dict[str, str], *, chat: bool) -> str:
    """Returns the template for a task. `languages` has the name of each language that is known, by its placeholder."""
    if task == "summarization":
        forms = _SUMMARIZE
    elif "target_language" not in languages:
        forms = _TRANSLATE_UNNAMED
    else:
        forms = _TRANSLATE if "source_language" in languages else _TRANSLATE_TO
    return forms[chat]


def with_languages(template: str, languages: dict[str, str], prefix: str) -> str:
    """Returns the template with `{source}` as its only placeholder, and `prefix` before that."""
    values = {name: _escaped(text) for name, text in languages.items()} | {SOURCE: _escaped(prefix) + "{source}"}
    return "".join(_escaped(text) + (values[name] if name else "") for text, name, _, _ in Formatter().parse(template))


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
