"""Finds an apply or undo that was cut short. Every command calls this, so it imports little."""

import os

from cake.config.paths import data_dir


def recover() -> list[str]:
    """Finish or roll back each one, and say so."""
    try:
        if not os.listdir(data_dir() / "changes/journals"):
            return []
    except OSError:
        return []
    from cake.core.changes.apply.transaction import recover_all

    return recover_all()
