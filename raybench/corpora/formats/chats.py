"""Reads chats in the formats of OpenAI, TRL and ShareGPT. Each question with its answer is one pair."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from raybench.corpora import languages
from raybench.corpora.records import Changed, LeftOut, Record, is_list_of_records

SYSTEM_IS_UNREAD = "the system message is no part of the source"  # which holds only for a model that reads none

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt"), "assistant"),
}


class Question(Changed):
    """A user's message, with the system message of its chat."""

    system = ""


class _Message(NamedTuple):
    role: str  # system, user, assistant, or "" for a tool
    text: str
    fault: str  # why an exchange with this message gives no pair, or "" if it does


def is_chat(value: Any) -> bool:
    return is_list_of_records(value) and any(_role(message) for message in value if message)


def exchanges(record: Record) -> Iterator[Record]:
    """Turns a chat into records with the fields `user` and `assistant`. Any other record comes back as it is."""
    chats = [field for field, value in record.items() if is_chat(value)]
    if "prompt" in chats or "completion" in chats:
        yield _completed(record)
    elif len(chats) == 1 or "messages" in chats:
        field = "messages" if "messages" in chats else chats[0]
        others = {key: value for key, value in record.items() if key not in chats}
        for exchange in _exchanges(list(map(_message, record[field]))):
            yield exchange if isinstance(exchange, LeftOut) else others | exchange
    else:
        yield record


def _completed(record: Record) -> Record:
    """Returns the last exchange of a prompt and its completion. Earlier exchanges in the prompt are only examples."""
    messages: list[_Message] = []
    for field, role in (("prompt", "user"), ("completion", "assistant")):
        value: Any = record.get(field)
        messages += map(_message, value if is_chat(value) else [{"role": role, "content": value}])
    *_, last = _exchanges(messages)
    if isinstance(last, LeftOut):
        return last
    return record | {"prompt": last.pop("user"), "completion": last.pop("assistant")} | last


def _exchanges(messages: list[_Message]) -> Iterator[Record]:
    system = "\n".join(message.text for message in messages if message.role == "system")
    spoken = [message for message in messages if message.role != "system"]
    turns = [list(turn) for _, turn in groupby(spoken, key=lambda message: message.role == "user")]
    if not turns or turns[0][0].role != "user":
        fault = turns[0][0].fault if turns else ""
        yield LeftOut(fault or "an answer has no user's message before it")
        turns = turns[1:]
    for number in range(0, len(turns), 2):
        question = turns[number]
        answer = turns[number + 1] if number + 1 < len(turns) else []
        faults = [message.fault for message in question + answer if message.fault]
        if faults:
            yield LeftOut(faults[0])
            continue
        reasons = [SYSTEM_IS_UNREAD] if system else []
        if number:
            reasons.append("the chat's earlier turns are no part of the source")
        asked = Question("\n".join(message.text for message in question), *reasons)
        asked.system = system
        exchange: Record = {"user": asked, "assistant": "\n".join(message.text for message in answer)}
        yield exchange | _asked_language(system)


def _asked_language(system: str) -> Record:
    """Returns a field with the language of "Translate into German", so that another direction is noticed."""
    names = re.findall(r"\b(?:in)?to ([A-Z][a-z]{3,})\b", system)
    found = {name for name in names if languages.identify(name)}
    return {"system.target_language": found.pop()} if len(found) == 1 else {}


def _role(message: Record) -> str:
    return _ROLES.get(str(message.get("role") or message.get("from")).strip().lower(), "")


def _message(message: Record) -> _Message:
    content = next((message[key] for key in ("content", "value", "parts", "text") if message.get(key)), "")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    fault = ""
    if not _role(message) or message.get("tool_calls") or message.get("function_call"):
        fault = "it has a tool's or a third speaker's message"
    elif not all(isinstance(text, str) for text in texts):
        fault = "a message holds more than text"
    elif str(message.get("weight")) in ("0", "0.0"):
        fault = "its answer has the weight 0"
    return _Message(_role(message), "\n".join(text for text in texts if isinstance(text, str)), fault)
