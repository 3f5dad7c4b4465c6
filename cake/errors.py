"""The errors a user may see. Each message names the cause and the way out."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

INTERRUPTED = 130
"""The exit code after Ctrl-C, as in a shell."""


class CakeError(Exception):
    """The run failed."""

    exit_code = 1

    def __init__(self, *args: object, resume_advice: str = "") -> None:
        """`resume_advice` continues the message, with `{}` for the flag that resumes a session."""
        super().__init__(*args)
        self.resume_advice = resume_advice

    def with_advice(self, resume_flag: str | None) -> str:
        """The message. With no flag, the session cannot be resumed."""
        return str(self) + (self.resume_advice.format(resume_flag) if resume_flag else "")


class LimitError(CakeError):
    """A limit ended the run."""

    exit_code = 2

    def __init__(self, limit: str, message: str, resume_advice: str = "") -> None:
        super().__init__(message, resume_advice=resume_advice)
        self.limit = limit


class SetupError(CakeError):
    """Bad flags or settings, no credentials, or an untrusted project."""

    exit_code = 3


class SandboxError(SetupError):
    """The walls could not be built, or stopped standing."""


class ToolError(CakeError):
    """A tool call failed. The message goes to the model and the run goes on."""


class SchemaUnmet(CakeError):
    """The final answer does not meet `--output-schema`."""


class CheckFailed(CakeError):
    """The `--until` check did not pass."""


class Stuck(CakeError):
    """The model kept doing the same thing to no effect."""


class NotDone(CakeError):
    """An unattended task ended without its work. `partial` is what the model said."""

    def __init__(self, message: str, partial: str = "") -> None:
        super().__init__(message)
        self.partial = partial


@contextmanager
def explained(action: str, error_type: type[CakeError] = CakeError) -> Iterator[None]:
    """Turns a failure of the disk into a message."""
    try:
        yield
    except OSError as error:
        raise error_type(f"cannot {action}: {describe(error)}") from error


def describe(error: OSError) -> str:
    cause = error.strerror or str(error)
    cause += f" ({error.filename})" if isinstance(error.filename, str | Path) else ""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    return f"{cause}; free some space first" if is_full else cause
