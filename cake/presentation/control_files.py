"""What cake did about changes to control files, in words."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cake.core.control_files.repair import Repaired
from cake.text import one_line, plural, some


def repair_sentence(repaired: Repaired) -> str:
    name, place = one_line(repaired.path, 200), one_line(str(repaired.kept_in))
    match repaired.action:
        case "taken out" if repaired.keys:
            return (
                f"A command may have changed {some(repaired.keys)} in {name}, "
                "which can make git run code outside the sandbox. The other keys stay, "
                f"and that change was taken out and kept in {place}."
            )
        case "taken out":
            return (
                f"{name} can make git or cake run code outside the sandbox, "
                f"so the change to it was taken out and kept in {place}."
            )
        case "held":
            return (
                f"The change to {some(repaired.keys)} holds inside the sandbox only. Git on the "
                "host keeps what it had until the user agrees, with `cake trust --git`."
            )
        case "offer":
            return (
                f"Your own git does not have the change to {some(repaired.keys)}. "
                "To review and take it: cake trust --git"
            )
        case "put back":
            return f"{name} is protected, and was put back."
        case "failed":
            return (
                f"Could not take out {name} ({repaired.error}); "
                "look at it before you run git or cake here."
            )
        case "more":
            others = plural(repaired.others, "more control file")
            return f"The same was done for {others}; see {place}."
        case "container restarted":
            return (
                "The container was restarted: the project and staged changes are intact, "
                "but background processes and /tmp are gone."
            )


def closed_git_folder_sentence(path: Path, setting: str) -> str:
    return (
        f"git may fail in the sandbox: this repository names {one_line(str(path))}, but nothing "
        f"there shows that the two belong together. If they do, add it to `[sandbox] {setting}`"
    )


def print_repairs(repairs: Iterable[Repaired]) -> None:
    """For the process that cleans up after a crash. The terminal may be gone by then."""
    with suppress(OSError):
        sys.stderr.writelines(f"cake: {repair_sentence(each)}\n" for each in repairs)
