"""The log file. Warnings always go there; `CAKE_LOG=debug` adds detail."""

import logging
import os
from io import TextIOWrapper
from pathlib import Path

from cake.config.paths import cache_dir
from cake.core.secrets.keys import key_values, redact
from cake.errors import CakeError
from cake.store.files import private_dir

_MAX_BYTES = 10 << 20


def log_path() -> Path:
    return cache_dir() / "cake.log"


class _PrivateLog(logging.FileHandler):
    def _open(self) -> TextIOWrapper:
        path = Path(self.baseFilename)
        private_dir(path.parent)
        if path.exists() and path.stat().st_size > _MAX_BYTES:
            path.replace(path.with_suffix(".old.log"))
        path.touch(0o600)
        return super()._open()

    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record), key_values())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """A log that cannot be written must not end the run or print over it."""


def start_logging() -> None:
    handler = _PrivateLog(log_path(), encoding="utf-8", errors="backslashreplace", delay=True)
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(name)s %(levelname)s %(message)s")
    if os.environ.get("CAKE_LOG", "").strip().lower() == "debug":
        logging.getLogger("cake").setLevel(logging.DEBUG)


def logged(error: Exception) -> CakeError:
    """Put an unexpected error's traceback in the log, and give one that a user can read."""
    start_logging()
    logging.getLogger("cake").error("unexpected error", exc_info=error)
    cause = str(error) if isinstance(error, OSError) else f"internal error: {error!r}"
    return CakeError(f"{cause}; details are in {log_path()}")


def as_cake_error(error: Exception) -> CakeError:
    """The error itself if a user can read it. Any other is `logged`."""
    return error if isinstance(error, CakeError) else logged(error)
