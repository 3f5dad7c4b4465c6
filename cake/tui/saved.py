"""What the terminal keeps between runs: prompt history and the chosen theme."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from prompt_toolkit.history import History

from cake.config.paths import data_dir
from cake.core.secrets.keys import key_values, redact
from cake.errors import CakeError
from cake.store.records import Stored

MAX_PROMPTS = 500
MAX_PROMPT_CHARACTERS = 20_000


class _Theme(Stored):
    name: str


class _Prompts(Stored):
    prompts: list[str]


def saved_folder() -> Path:
    return data_dir() / "terminal"


def chosen_theme() -> str:
    stored = _Theme.load(saved_folder() / "theme.json")
    return stored.name if stored else "default"


def choose_theme(name: str) -> None:
    if name != chosen_theme():
        _Theme(name=name).save(saved_folder() / "theme.json")


class PromptHistory(History):
    """One folder's prompts. Each write reads the file afresh, as other terminals share it."""

    def __init__(self, cwd: str, warn: Callable[[str], None]) -> None:
        super().__init__()
        key = hashlib.sha256(ascii(cwd).encode()).hexdigest()[:16]
        self._path = saved_folder() / f"history-{key}.json"
        self._warn = warn
        self._failed = False

    def load_history_strings(self) -> Iterable[str]:
        try:
            return reversed(self._read())
        except CakeError as error:
            self._give_up(error)
            return []

    def store_string(self, string: str) -> None:
        if self._failed or len(string) > MAX_PROMPT_CHARACTERS:
            return
        string = redact(string, key_values())
        try:
            _Prompts(prompts=[*self._read(), string][-MAX_PROMPTS:]).save(self._path)
        except CakeError as error:
            self._give_up(error)

    def _read(self) -> list[str]:
        stored = _Prompts.load(self._path)
        return stored.prompts if stored else []

    def _give_up(self, error: CakeError) -> None:
        self._failed = True
        self._warn(f"prompt history is not being kept: {error}")
