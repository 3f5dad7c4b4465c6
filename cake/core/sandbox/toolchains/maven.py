"""Finds the settings of Maven's installations, and takes their passwords out."""

import os
import re
import shutil
from collections.abc import Iterator

from cake.core.sandbox.toolchains.path_tokens import without_path_tokens
from cake.core.sandbox.toolchains.places import Places, matching
from cake.core.sandbox.toolchains.registries import without_credentials

_SETTINGS = "conf/settings.xml"
_PLACES = (
    ("/etc/maven", "settings.xml"),
    ("/opt", f"*maven*/{_SETTINGS}"),
    ("$M2_HOME", _SETTINGS),
    ("$MAVEN_HOME", _SETTINGS),
    ("$SDKMAN_DIR/candidates/maven", f"*/{_SETTINGS}"),
    ("$ASDF_DATA_DIR/installs/maven", f"*/{_SETTINGS}"),
    ("$MISE_DATA_DIR/installs/maven", f"*/{_SETTINGS}"),
    ("$MISE_DATA_DIR/installs/maven", f"*/*/{_SETTINGS}"),
)
_COMMENT = r"(?s)<!--.*?-->"
# `${env.NAME}` is no secret, and works inside if the user passes the variable.
_TEXT = r">(?!\s*(?:\$\{[^}]*\}\s*)?</).*?"
_SECRET = rf"(?is)<([\w.-]*(?:password|passphrase|token|secret)){_TEXT}</\1>"
_SERVER = r"(?s)<server>.*?</server>"
_HEADER = r"<value>(?![^<]*\$\{)"


def installed_settings(places: Places) -> Iterator[str]:
    for place, pattern in _PLACES:
        if os.path.isdir(folder := places.expand(place)):
            yield from (f"{folder}/{name}" for name in matching(folder, pattern))
    if program := shutil.which("mvn"):
        root = os.path.dirname(os.path.dirname(os.path.realpath(program)))
        yield from (f"{root}/{_SETTINGS}", f"{root}/libexec/{_SETTINGS}")


def without_passwords(text: str) -> str | None:
    """None if it has none. Maven refuses an empty file, and needs the mirrors in this one."""

    def server(found: re.Match[str]) -> str:
        # With a user's name left, Maven would send half a login in place of the lent one.
        has_header = "<httpHeaders>" in found[0] and re.search(_HEADER, found[0])
        return "" if has_header or re.search(_SECRET, found[0]) else found[0]

    def address(found: re.Match[str]) -> str:
        return without_path_tokens("maven", without_credentials(found[0]))

    text = re.sub(_COMMENT, "", text)
    shown = re.sub(_SECRET, "", re.sub(_SERVER, server, text))
    shown = re.sub(r"(?<=<url>)[^<]*", address, shown)
    return shown if shown != text else None
