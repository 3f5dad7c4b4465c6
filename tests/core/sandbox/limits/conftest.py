import time
from types import SimpleNamespace

import pytest

from cake.core.sandbox.limits import watcher
from tests.support.sandbox import until, write


class Checks:
    """The watcher's checks, so that a writer can keep in step with them however slow they are."""

    def __init__(self, folder):
        self.folder = folder
        """To be granted for reading."""
        self._file = write(folder / "pauses", "")
        count = f"$(wc -l < {self._file})"
        self.wait = f"seen={count}; until [ {count} -gt $seen ]; do sleep .005; done"
        """Shell code that ends after the next one."""

    @property
    def pauses(self):
        """The seconds that it chose to rest after each."""
        return list(map(float, self._file.read_text().split()))

    async def next(self):
        seen = len(self.pauses)
        await until(lambda: len(self.pauses) > seen)

    def rest(self, seconds):
        with self._file.open("a") as file:
            print(seconds, file=file)
        time.sleep(seconds)


@pytest.fixture
def checks(tmp_path, monkeypatch):
    made = Checks(tmp_path / "checks")
    monkeypatch.setattr(watcher, "time", SimpleNamespace(**vars(time) | {"sleep": made.rest}))
    return made
