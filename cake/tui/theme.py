"""Colours: a preset or a user's theme, with `theme.toml` on top."""

import tomllib
from pathlib import Path

from rich.errors import StyleSyntaxError
from rich.style import Style

from cake.config.paths import config_dir
from cake.errors import CakeError, SetupError
from cake.text import read_typed

# The terminal's own palette suits its background. Its yellow often does not, hence a fixed amber.
_DEFAULT = {
    "accent": "cyan",
    "muted": "dim",
    "success": "green",
    "warning": "color(172)",
    "error": "red",
    "added": "green",
    "removed": "red",
    "heading": "bold",
    "code": "cyan",
    "keyword": "magenta",
    "string": "green",
    "number": "cyan",
    "name": "bold",
    "comment": "dim italic",
}


# A preset has one colour for each of these groups, in this order.
_GROUPS = (
    ("accent", "name"),
    ("muted", "comment"),
    ("success", "added", "string"),
    ("warning",),
    ("error", "removed"),
    ("keyword",),
    ("code", "number"),
)
_PRESETS = {
    "dark": ("#7fb2ff", "#8b93a3", "#8fd18a", "#f0b452", "#ff7f85", "#c9a0ff", "#6fd6d0"),
    "light": ("#1a56c4", "#666c78", "#1d7330", "#9c5d00", "#c0202f", "#7a35b8", "#0b6f78"),
    "neon": ("#00e5ff", "#8d84b8", "#4dff9a", "#ffc400", "#ff4778", "#ff5cf4", "#b4f8ff"),
}


def _user_themes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((config_dir() / "themes").glob("*.toml"))}


def theme_names() -> list[str]:
    return list(dict.fromkeys(["default", *_PRESETS, *_user_themes()]))


def default_styles() -> dict[str, Style]:
    return {part: Style.parse(words) for part, words in _DEFAULT.items()}


def load_styles(name: str) -> dict[str, Style]:
    styles = default_styles()
    if path := _user_themes().get(name):
        styles |= _read(path)
    elif colours := _PRESETS.get(name):
        for parts, colour in zip(_GROUPS, colours, strict=True):
            styles |= dict.fromkeys(parts, Style.parse(colour))
        styles["heading"] += styles["accent"]
    elif name != "default":
        raise CakeError(f"there is no theme {name!r}; /theme lists them")
    overrides = config_dir() / "theme.toml"
    return styles | _read(overrides) if overrides.exists() else styles


def _read(path: Path) -> dict[str, Style]:
    try:
        table = tomllib.loads(read_typed(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from error
    styles = {}
    for part, words in table.items():
        if part not in _DEFAULT:
            raise SetupError(f"{path}: {part!r} is not one of {', '.join(_DEFAULT)}")
        try:
            styles[part] = Style.parse(str(words))
        except StyleSyntaxError as error:
            raise SetupError(
                f'{path}: {part} = {words!r} is not a style such as "bold green" or "#ff8800"'
            ) from error
    return styles
