"""Somebody who types what a page shows, and compares what the real program prints."""

import os
import re
import subprocess
from pathlib import Path

from tests.manual.pages import CHECKOUT, examples, exchanges
from tests.support.sandbox import write
from tests.support.user import CAKE

_VARYING = re.compile(
    r"\b[0-9a-f]{8}(?:[0-9a-f]{4})?\b"  # A session's id, or a placeholder's.
    r"|\b(?:\d+m ?)?[\d.]+ ?m?s\b|[\d,]+(?= tokens)"
)


def _stable(text):
    """Tables are padded to their widest cell, so runs of spaces vary too."""
    return "".join(f"{' '.join(line.split())}\n" for line in _VARYING.sub("#", text).splitlines())


def shows(shown, printed):
    """A line of three dots stands for any lines."""
    lines = _stable(shown).splitlines(keepends=True)
    pattern = "".join("(?:.*\n)*" if line == "...\n" else re.escape(line) for line in lines)
    return bool(re.fullmatch(pattern, _stable(printed)))


class Reader:
    def __init__(self, user):
        self.home = user.home
        self.variables = {"PATH": f"{Path(CAKE).parent}:{os.environ['PATH']}"}
        self._state = user.home.parent / "shell-state"
        self._state.touch()

    def follow(self, page, section=None, replacing=None, failing=()):
        """`replacing` swaps the page's hosts and ports for the test's own. Each command must exit
        0, except that each one in `failing` must fail the first time."""
        failing, drifted = list(failing), []
        blocks = [
            example
            for example in examples(CHECKOUT / "docs" / page)
            if example.language != "inline" and section in (None, example.section)
        ]
        assert blocks, section
        for language, text, _, file in blocks:
            for old, new in ({"/home/you": self.home} | (replacing or {})).items():
                text = text.replace(old, str(new))
            if language == "console":
                for command, shown in exchanges(text):
                    done = self.type(command)
                    failed = done.returncode != 0
                    if not shows(shown, done.stdout) or failed != (command in failing):
                        drifted.append(f"$ {command}\n{done.stdout}(exit {done.returncode})")
                    failing = [each for each in failing if each != command]
            elif language != "sh":
                self._add(file, text)
            elif "uv tool install" not in text:  # tests/cli/test_install.py installs cake.
                done = self.type(text)
                assert done.returncode == 0, done.stdout
        assert not drifted, "\n".join(drifted)

    def type(self, script):
        """The folder and the variables carry over, as in one shell."""
        keep = f'{{ export -p; echo "cd ${{PWD@Q}}"; }} >{self._state}'
        return subprocess.run(
            ["bash", "-ec", f". {self._state}\n{script}\n{keep}"],
            env=os.environ | self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _add(self, file, text):
        path = Path(file).expanduser()
        write(path, f"{path.read_text()}\n{text}" if path.exists() else text)
