"""Says which files may hold secrets, which values in them are secret, and how those get printed."""

import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

from cake.core.secrets.mask import in_base64
from cake.text import visible

MIN_CHARS = 6
"""Shorter text turns up by chance, so it is masked only beside its name."""
_BASE64_BYTES = range(MIN_CHARS, 1024)

_DOTENV = re.compile(r"(?i)\.env([._-].*)?|.+\.env(\.local)?|\.envrc|\.flaskenv|\.dev\.vars(\..*)?")
_LOGINS = re.compile(r"\.(npmrc|yarnrc\.yml|pypirc|netrc|git-credentials)")
_KEY_FILE = re.compile(r"(?i).+\.(pem|key|p8)|id_(rsa|dsa|ecdsa|ed25519).*(?<!\.pub)")
_SECRET_JSON = re.compile(r"(?i).*(secret|credential|service.?account|\bauth\b|\btoken\b).*\.json")
_GRANTS = ("private_key", "private_key_id", "client_secret", "refresh_token")

_PEM = re.compile(
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?:\s+[\w-]+: [^\r\n]*)*\s+([A-Za-z0-9+/=\s]+)"
)
_JSON_FIELD = re.compile(r'"([\w.-]{1,64})"\s*:\s*"((?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|[^"\\])*)"')
_LOGIN_FIELD = re.compile(r"(?i)\b(\w{0,20}(?:token|password|auth|ident))[ \t=:]+['\"]?([^\s'\"]+)")
_LOOSE_LINE = re.compile(r"(?m)^[ \t#]*(?:export[ \t]+)?([\w.-]+)[ \t]*(?:=|: )[ \t]*([^\r\n]+)")
_QUOTED = re.compile(r"""(?s)[^=]*=\s*(?:"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)')""")
_URL = re.compile(r"(?i)\b[a-z][a-z0-9+.:-]{0,30}://\S*")
_REFERENCE = re.compile(r"\$\{[^}]{0,200}\}|^\$[A-Z_]+$")

_SECRET_ENDING = re.compile(
    r"(?i)(secret|pass(word|wd|phrase)?|pwd|pw|token|key|salt|pepper|auth|credentials?|pin)"
    r"(_?(base|id|\d+|dev|prod|test|live|old|new))?$"
)
_SECRET_WORD = re.compile(r"(?i)(^|_)(secret|pass(word|wd)?|token|key)_")
_DESCRIBES_ONE = re.compile(
    r"(?i).*_(url|uri|path|file|dir|host|name|user|type|header|prefix|algorithm|alg|expires_in|"
    r"expiry|expiration|ttl|lifetime|timeout|length|size|region|driver|provider|issuer|audience)"
)
_SWITCHES = ("true", "false", "yes", "no", "on", "off", "none", "null", "0", "1")
_WORD = r"(?:[a-z]{1,16}|[A-Z][a-z]|[A-Z]{1,16}|[a-z]{0,12}(?:[A-Z][a-z]{2,12}){1,4})"
_PLAIN_PART = re.compile(rf"\d{{0,10}}|\d{{1,4}}[A-Za-z]{{1,3}}|{_WORD}(?:\d{{1,2}}[a-z]?)?")


GIT_CONFIG = "git/config"
"""Stands for a repository's configuration, whose own name says nothing."""


class Secret(NamedTuple):
    name: str
    text: str
    beside: tuple[tuple[str, str], ...] = ()
    """For a value that is too common to mask alone: what may stand before and after it."""


def is_dotenv(name: str) -> bool:
    return bool(_DOTENV.fullmatch(name))


def is_named_for_secrets(name: str) -> bool:
    return name == GIT_CONFIG or any(
        kind.fullmatch(name) for kind in (_DOTENV, _LOGINS, _KEY_FILE, _SECRET_JSON)
    )


def may_be_a_key(name: str) -> bool:
    """An ssh key or a service account has whatever name its owner chose."""
    return "." not in name or name.endswith(".json")


def secrets_in(file_name: str, data: bytes) -> list[Secret]:
    if not is_named_for_secrets(file_name) and not (b"PRIVATE KEY" in data or b"_secret" in data):
        return []
    text = _decoded(data)
    found = [Secret(file_name, body.strip()) for body in _PEM.findall(text)]
    if is_dotenv(file_name):
        for name, value, written in _assignments(text):
            found += _in_value(name, value, written)
    elif file_name.endswith(".json"):
        for name, value, written in _json_fields(text):
            if name in _GRANTS or (
                _SECRET_JSON.fullmatch(file_name) and _SECRET_ENDING.search(name)
            ):
                found += _in_value(name, value, written)
    elif file_name == GIT_CONFIG:
        for login in re.findall(r'https?://[^/\s"]*@', text):
            found += _in_url("git-login", login)
        for value in re.findall(r'(?im)extraheader\s*=.*[\s:]([^\s":]+)"?\s*$', text):
            found += _in_value("git-header", value, value)
    elif _LOGINS.fullmatch(file_name):
        for name, value in _LOGIN_FIELD.findall(text):
            found += _in_value(name, value, value, is_secret=True)
        for url in _URL.findall(text):
            found += _in_url(file_name, url)
    elif _KEY_FILE.fullmatch(file_name) and re.fullmatch(r"\s*[!-~]{16,}\s*", text):
        found.append(Secret(file_name, text.strip()))
    return found


def dotenv_values(data: bytes) -> dict[str, str]:
    from dotenv.parser import parse_stream

    bindings = parse_stream(io.StringIO(_decoded(data)))
    return {each.key: each.value for each in bindings if each.key and each.value}


def spellings(text: str) -> list[str]:
    """`text`, and what JSON, Python, a URL, a shell or a terminal's escaping makes of it."""
    unix = text.replace("\r\n", "\n")
    forms = dict.fromkeys([text, unix, unix.replace("\n", "\r\n")])
    return list(dict.fromkeys(each for form in forms for each in _escaped(form)))


def base64_spellings(secret: Secret) -> list[str]:
    data = encoded(secret.text)
    if secret.beside or b"\n" in data or len(data) not in _BASE64_BYTES:
        return []
    return [each.decode() for each in dict.fromkeys(in_base64(data))]


def _escaped(text: str) -> list[str]:
    data = encoded(text)
    lossy = data.decode(errors="replace")
    return [
        text,
        lossy,
        visible(lossy),
        json.dumps(text)[1:-1],
        json.dumps(text)[1:-1].replace("/", "\\/"),
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(data)[2:-1],
        quote(data),
        quote(data, safe=""),
        quote_plus(data),
        text.replace("'", "'\\''"),
        text.replace("'", "'\"'\"'"),
        re.sub(r'["$`\\]', r"\\\g<0>", text),
    ]


def encoded(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # JSON can spell half of a pair.
        return text.encode(errors="replace")


def _decoded(data: bytes) -> str:
    return data.decode("utf-8-sig", "surrogateescape")


def _assignments(text: str) -> Iterator[tuple[str, str, str]]:
    """Each name, its value, and the value as the file spells it."""
    from dotenv.parser import parse_stream  # A project without a dotenv file never loads it.

    for key, value, (source, _), _ in parse_stream(io.StringIO(text)):
        if key and value:
            quoted = _QUOTED.match(source)
            yield key, value, (quoted[1] or quoted[2]) if quoted else value
            continue
        # A key that was commented out, or that lacks a closing quote, still opens its door.
        for name, rest in _LOOSE_LINE.findall(source):
            value = re.split(r"\s#", rest)[0].strip().strip("'\"`")
            if " " not in value or ("#" not in source and _SECRET_ENDING.search(name)):
                yield name, value, value


def _json_fields(text: str) -> Iterator[tuple[str, str, str]]:
    for name, written in _JSON_FIELD.findall(text):
        yield name, json.loads(f'"{written}"', strict=False), written


def _is_secret_name(name: str, value: str) -> bool:
    if _SECRET_ENDING.search(name):
        return True
    is_setting = _DESCRIBES_ONE.fullmatch(name) or value.isdigit()
    return bool(_SECRET_WORD.search(name)) and not is_setting


def _in_value(name: str, value: str, written: str, *, is_secret: bool = False) -> Iterator[Secret]:
    is_secret = is_secret or _is_secret_name(name, value)
    literal = _REFERENCE.sub("", value).strip()
    if not literal or literal.lower() in _SWITCHES or re.search(r"\$\(\S+ ", literal):
        return
    if _URL.fullmatch(value):
        for url in dict.fromkeys((value, written)):
            yield from _in_url(name, url)
    elif _is_plain(literal) and (not is_secret or literal.startswith(("/", "./", "../", "~/"))):
        return
    elif not _is_common(literal):
        yield from (Secret(name, text) for text in dict.fromkeys((written, value)))
        # A program may print one of a list, or the token after `Bearer`.
        parts = re.split(r"[\s,;`]+(?:\w{1,20}=(?=[^=]))?", _REFERENCE.sub(" ", value))
        yield from (Secret(name, part) for part in parts if part != value and _is_random(part, 12))
        for field, text, _ in _json_fields(value):
            if _SECRET_ENDING.search(field) and not _is_common(text):
                yield Secret(name, text)
        for url in _URL.findall(value):
            yield from _in_url(name, url)
    elif is_secret:
        marks = ("", '"', "'")
        signs = [sign + mark for sign in ("=", " = ", ": ", '": ', "': ") for mark in marks]
        yield Secret(name, written, tuple((name + sign, "") for sign in signs))


def _in_url(name: str, url: str) -> Iterator[Secret]:
    """Its password and its tokens. The rest of it helps whoever debugs a connection."""
    rest = url.partition("://")[2]
    login = re.match(r"([^:/@]*):(?!\d+/)([^?]+|[^/]+)@|([^:/@]+)@", rest)
    found = [(login[2], f"{login[1]}:", "@")] if login and login[2] else []
    if login and _is_random(user := login[1] or login[3] or ""):
        found.append((user, "", ""))
    rest = rest[login.end() if login else 0 :]
    for key, value in re.findall(r"[?&;]([\w.-]+)=([^&;#]+)", rest):
        if _SECRET_ENDING.search(key) or key.lower() in ("sig", "signature"):
            found.append((value, f"{key}=", ""))
    # A webhook's token is a part of its path.
    found += [(part, "", "") for part in rest.split("?")[0].split("/")[1:] if _is_random(part, 20)]
    for text, before, after in found:
        if _REFERENCE.fullmatch(text):
            continue
        if _is_common(text):
            yield Secret(name, text, ((before, after),))
        else:
            yield Secret(name, text)
            if not _is_common(decoded := unquote(text)):
                yield Secret(name, decoded)


def _is_common(text: str) -> bool:
    """Whether masking it everywhere would garble ordinary output."""
    return len(text) < MIN_CHARS or bool(re.fullmatch(r"[A-Za-z][a-z]{1,11}|\d{1,7}", text))


def _is_plain(text: str) -> bool:
    """Words and small numbers, as in `us-east-1`, `localhost:5432` or `/var/log/app`."""
    parts = re.split(r"[-_./:,;@~*=<>()\[\]{}'\"\s]+", text)
    return all(_PLAIN_PART.fullmatch(part) or _is_foreign_word(part) for part in parts)


def _is_foreign_word(text: str) -> bool:
    return text.isalpha() and not text.isascii() and len(text) <= 16


def _is_random(text: str, min_chars: int = 8) -> bool:
    return len(text) >= min_chars and not _is_plain(text)
