"""What cake did about changes to control files, in words."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from cake.core.control_files.repair import Repaired
from cake.text import one_line, plural


def repair_sentence(repaired: Repaired) -> str:
    name, place = one_line(repaired.path, 200), one_line(str(repaired.kept_in))
    match repaired.action:
        case "taken out" if repaired.keys:
            return (
                f"A command may have changed {one_line(', '.join(repaired.keys), 200)} in {name}, "
                "which can make git run code outside the sandbox. The other keys stay, "
                f"and that change was taken out and kept in {place}."
            )
        case "taken out":
            return (
                f"{name} can make git or cake run code outside the sandbox, "
                f"so the change to it was taken out and kept in {place}."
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


def print_repairs(repairs: Iterable[Repaired]) -> None:
    """For the process that cleans up after a crash. The terminal may be gone by then."""
    with suppress(OSError):
        sys.stderr.writelines(f"cake: {repair_sentence(each)}\n" for each in repairs)
