"""Keeps passwords, tokens and signatures out of what is shown."""

import os
import re
from urllib.parse import unquote

_LINKS = re.compile(r"(::(?=(?:[a-z0-9]+::)*[a-z0-9]+://))", re.IGNORECASE)
# A password may hold "/" and "@". A port does not begin one, and "container@account" is none.
_PASSWORD = re.compile(r"(?<=://)(?<!file://)[^/:\[]*:(?!\d+[/?]).*@", re.DOTALL)
_TOKEN = re.compile(r"(?:(?<=http://)|(?<=https://))[^/]*@", re.IGNORECASE)
# Outside HTTP, "?" is an ordinary character of a name, unless a signature or the like follows.
_SIGNED = re.compile(
    r"\?(?:[^?]*&)?(?:sig|sas|[\w-]*(?:signature|token|secret|password|credential|_key|keyid))=",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")
_SHORTEST_SECRET_CHARS = 6  # shorter values are settings, and occur in ordinary words
_MOST_CHARS = 300


def without_secrets(url: str) -> str:
    if "://" not in url:
        return url
    links = (_TOKEN.sub("", _PASSWORD.sub("", split_query(link)[0])) for link in _LINKS.split(url))
    return "".join(links)


def split_query(url: str) -> tuple[str, str]:
    """The address, and the query with its "?"."""
    is_http = re.search(r"(^|::)https?://", url, re.IGNORECASE)
    password = _PASSWORD.search(_SIGNED.split(url)[0])
    query = (re.compile(r"\?") if is_http else _SIGNED).search(
        url, password.end() if password else 0
    )
    return (url[: query.start()], url[query.start() :]) if query else (url, "")


def words_of(error: BaseException | str, url: str = "") -> str:
    """What a client or a server says, in one line. Clients quote URLs and headers as they are."""
    text = str(error).strip().partition("\n")[0]
    text = re.sub(r"[a-z][a-z0-9+]*://[^\s'\"]+", lambda found: without_secrets(found[0]), text)
    values = ";".join(value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    words, passwords = re.findall(r"(?:^|;|Key=|sig=)(?!\w+=[^=;])([^;&\s]+)", values), []
    for link in _LINKS.split(url):
        address, query = split_query(link)
        if login := _PASSWORD.search(address) or _TOKEN.search(address):
            passwords.append(login[0][:-1].split(":", 1)[-1])
        words += re.findall(r"=([^&]+)", query)
    secrets = passwords + [word for word in words if len(word) >= _SHORTEST_SECRET_CHARS]
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text[:_MOST_CHARS].rstrip(".")
