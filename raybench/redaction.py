"""Keeps the passwords and tokens of URIs out of everything that is stored or shown."""

import re
from urllib.parse import quote, quote_plus, unquote

_URI = re.compile(r"(?<![\w+])[\w+]+://[^\s\"<>]+")
_AZURE = re.compile(r"(abfss?|wasbs?)://[\w-]+@[^@]*")  # these have a container's name before the @, and no user
# A password may hold any character, / and @ too.
_USER = re.compile(r"[^/?:]*:.*@|[^/?]*@", re.DOTALL)
_HTTP_WITH_PORT = re.compile(r"https?://[^/?:@]*:\d+[/?]")  # a later @ is part of the path or the query
# These query options say where a store is. Without them, a copy of the spec would name another store.
_HARMLESS = re.compile(r"(endpoint_override|scheme|region|anonymous|sslmode|allow_bucket_creation)=[\w.:/-]*")
_MIN_SECRET_LENGTH = 4  # a search for a shorter secret would match ordinary words


def redact(text: str, *uris: str | None) -> str:
    """Returns the text with the user, password and query removed from every URI in it.

    Libraries also quote a URI in pieces, so the secrets of the given `uris` are masked wherever they appear.
    """
    for uri in filter(None, uris):
        public, secrets = _split(uri)
        text = text.replace(uri, public)
        spellings = {encode(secret) for secret in secrets for encode in (str, unquote, quote, quote_plus)}
        for spelling in sorted(spellings, key=len, reverse=True):
            if len(spelling) >= _MIN_SECRET_LENGTH:
                text = text.replace(spelling, "***")
    return _URI.sub(_redact_match, text)


def without_secrets(uri: str) -> str:
    """Returns the URI without its user, its password, and the query options that may be secret."""
    return _split(uri)[0]


def _redact_match(match: re.Match[str]) -> str:
    """Redacts a URI that was found in a sentence, and keeps the punctuation that follows it."""
    uri = match[0].rstrip(".,:;')]}")
    return without_secrets(uri) + match[0][len(uri) :]


def _split(uri: str) -> tuple[str, list[str]]:
    """Returns the part of a URI that may be shown, and the secrets that were taken out of it."""
    scheme, slashes, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    secrets = []
    user = _USER.match(rest)
    if user and not (_AZURE.fullmatch(uri) or _HTTP_WITH_PORT.match(uri)):
        secrets.append(user[0][:-1].split(":", 1)[-1])  # a name with no password is a token
        rest = rest[user.end() :]
    rest, _, query = rest.partition("?")
    kept = [part for part in query.split("&") if _HARMLESS.fullmatch(part)]
    secrets += [part.split("=", 1)[-1] for part in query.split("&") if part not in kept]
    public = scheme + slashes + rest
    if kept:
        public += "?" + "&".join(kept)
    return public, secrets
