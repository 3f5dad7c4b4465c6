"""The small, versioned JSON files that cake keeps for itself."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from cake.errors import CakeError, SetupError, explained
from cake.store.files import write_private


class Stored(BaseModel):
    """A subclass declares the fields. On disk they follow a `version`."""

    model_config = ConfigDict(defer_build=True)

    VERSION: ClassVar[int] = 1
    WHEN_DAMAGED: ClassVar[str] = "repair or delete it"
    DISK_ERROR: ClassVar[type[CakeError]] = CakeError

    @classmethod
    def load(cls, path: Path) -> Self | None:
        with explained(f"read {path.name}", cls.DISK_ERROR):
            try:
                fields = json.loads(path.read_bytes())
                if fields["version"] > cls.VERSION:
                    raise SetupError(f"{path} was written by a newer cake; upgrade cake to use it")
                return cls.model_validate(fields)
            except FileNotFoundError:
                return None
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise SetupError(f"{path} is damaged; {cls.WHEN_DAMAGED}") from error

    def save(self, path: Path) -> None:
        fields = {"version": self.VERSION, **self.model_dump()}
        with explained(f"write {path.name}", self.DISK_ERROR):
            write_private(path, json.dumps(fields, indent=1).encode())
