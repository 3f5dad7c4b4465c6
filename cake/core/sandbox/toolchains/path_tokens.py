"""Finds a token that a registry takes as a part of its URL's path."""

import re
from hashlib import sha256

# The others write the registry's URL into the project's lock file, which a placeholder would spoil.
_TOOLS = ("pip", "go", "maven")
_URL = re.compile(r"https://[^\s,|<]+")
_SEGMENT = re.compile(r"(?<=[^/]/)[\w-]{16,}(?=/|$)", re.ASCII)
_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){4}[0-9a-f]{8}")
_BEFORE_A_TOKEN = ("/auth/", "/priv/", "/t/", "/token/")


def path_tokens(tool: str, url: str) -> list[str]:
    """A guess. A wrong one still works inside, since the proxy puts the text back."""
    if tool not in _TOOLS or not url.startswith("https://"):
        return []
    return [
        found[0]
        for found in _SEGMENT.finditer(url)
        if url[: found.start()].endswith(_BEFORE_A_TOKEN) or _looks_random(found[0])
    ]


def placeholder_for(token: str) -> str:
    """The same in each session, since caches are filed under the URL."""
    return f"cake-lent-{sha256(token.encode()).hexdigest()[:8]}"


def without_path_tokens(tool: str, text: str) -> str:
    for url in _URL.findall(text):
        for token in path_tokens(tool, url):
            text = text.replace(token, placeholder_for(token))
    return text


def _looks_random(segment: str) -> bool:
    """Words change between small letters, capitals and digits far less often."""
    if _UUID.fullmatch(segment):  # It more often names a feed.
        return False
    runs = re.findall(r"[a-z]+|[A-Z]+|\d+", segment)
    return len(runs) > 0.4 * len(segment) or bool(re.fullmatch(r"[0-9a-f]{32,}", segment))
