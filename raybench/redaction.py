"""Keeps the passwords and tokens of URIs out of all that is stored or shown."""

import re
from urllib.parse import quote, quote_plus, unquote

_URI = re.compile(r"(?<![\w+])[\w+]+://[^\s\"<>]+")
_AZURE = re.compile(r"(abfss?|wasbs?)://[\w-]+@[^@]*")  # a container's name stands where a user's would
# A password may hold any character, / and @ too.
_USER = re.compile(r"[^/?:]*:.*@|[^/?]*@", re.DOTALL)
_PORT = re.compile(r"https?://[^/?:@]*:\d+[/?]")  # as HTTP clients read it, whatever @ follows
# These say where a store is. Without them, a copy of the spec would name another one.
_HARMLESS = re.compile(r"(endpoint_override|scheme|region|anonymous|sslmode|allow_bucket_creation)=[\w.:/-]*")
_SHORTEST = 4  # a shorter secret, sought on its own, would be found in ordinary words


def redact(text: str, *uris: str | None) -> str:
    """The text, with no user, password or query in any URI.

    Libraries also quote a URI in pieces. So the secrets of `uris`, where they are known, go wherever they stand.
    """
    for uri in filter(None, uris):
        public, secrets = _split(uri)
        text = text.replace(uri, public)
        spelled = {way(secret) for secret in secrets for way in (str, unquote, quote, quote_plus)}
        for secret in sorted(spelled, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST else text
    return _URI.sub(lambda found: _in_a_sentence(found[0]), text)


def without_secrets(uri: str) -> str:
    return _split(uri)[0]


def _in_a_sentence(found: str) -> str:
    uri = found.rstrip(".,:;')]}")
    return without_secrets(uri) + found[len(uri) :]


def _split(uri: str) -> tuple[str, list[str]]:
    """What may be shown of a URI, and its secrets."""
    scheme, slashes, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    secrets = []
    if not (_AZURE.fullmatch(uri) or _PORT.match(uri)) and (user := _USER.match(rest)):
        secrets.append(user[0][:-1].split(":", 1)[-1])  # a name with no password is a token
        rest = rest[user.end() :]
    rest, _, query = rest.partition("?")
    kept = [part for part in query.split("&") if _HARMLESS.fullmatch(part)]
    secrets += [part.split("=", 1)[-1] for part in query.split("&") if part not in kept]
    return scheme + slashes + rest + ("?" + "&".join(kept)) * bool(kept), secrets
