"""One task's results as one file on the claim. What a pod wrote is not trusted on its way back."""

import io
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from cake.batch.results import PATCH, RESULT, TRANSCRIPT, WORK, TaskResult, publish, read_result
from cake.batch.tasks import BatchTask
from cake.core.secrets.keys import redact
from cake.errors import CakeError, explained
from cake.store.files import private_dir, write_private

ARCHIVE = "results.zip"
MAX_BYTES = 256 << 20
"""Packed or not."""
_MAX_FILES = 1000
_NAMES = re.compile(
    rf"{'|'.join(map(re.escape, (RESULT, PATCH, TRANSCRIPT)))}|subagent-[\w-]{{1,64}}\.jsonl"
)

_Amount = Annotated[float, Field(strict=True, allow_inf_nan=False)]


class BadArchive(CakeError):
    pass


class _ShownCost(BaseModel):
    total: _Amount | None


class _ShownCheck(BaseModel):
    passed: object
    runs: object


class _ShownFacts(BaseModel):
    """What the closing table counts on, beyond the types of a `TaskResult`."""

    seconds: _Amount
    cost: _ShownCost | None
    check: _ShownCheck | None


def pack(folder: Path, secrets: Sequence[str]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(folder.iterdir()):
            data = file.read_bytes()
            if file.name != PATCH:  # A patch with a word replaced would be wrong.
                data = redact(data.decode(), secrets).encode()
            archive.writestr(file.name, data)
    return packed.getvalue()


def unpack(data: bytes, out: Path, task: BatchTask) -> TaskResult:
    """Puts the results in `out`, whole or not at all."""
    with explained(f"write the results of {task.id}"):
        staging = Path(tempfile.mkdtemp(dir=private_dir(out / WORK)))
        try:
            for name, content in _files(data).items():
                write_private(staging / task.id / name, content)
            result = read_result(staging, task)
            if not (result and result.id == task.id and _can_be_shown(result)):
                raise BadArchive("the pod's results are damaged, or are those of another task")
            publish(staging / task.id, out, task.id)
        finally:
            shutil.rmtree(staging)
    return result


def without_results(task: BatchTask, reason: str) -> bytes:
    """The archive of a task whose own did not arrive."""
    result = TaskResult.of(task, "error", error=reason)
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder, RESULT))
        for name in (PATCH, TRANSCRIPT):
            Path(folder, name).touch()
        return pack(Path(folder), ())


def _files(data: bytes) -> dict[str, bytes]:
    too_large = BadArchive(f"the pod's results are larger than the {MAX_BYTES >> 20} MiB limit")
    if len(data) > MAX_BYTES:
        raise too_large
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            if len(entries) > _MAX_FILES or sum(each.file_size for each in entries) > MAX_BYTES:
                raise too_large
            files = {}
            for entry in entries:
                # Other methods than this one can swell before the stated size is checked.
                is_plain = entry.compress_type == zipfile.ZIP_DEFLATED
                if not (is_plain and _NAMES.fullmatch(entry.filename)):
                    raise BadArchive("the pod's results hold a file that cake does not write")
                with archive.open(entry) as file:
                    files[entry.filename] = file.read(entry.file_size + 1)
            return files
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError):
        raise BadArchive("the pod's results are damaged") from None


def _can_be_shown(result: TaskResult) -> bool:
    try:
        _ShownFacts.model_validate(result, from_attributes=True)
    except ValueError:
        return False
    return True
