import io
import json
import os
import zipfile

import pytest

from cake.batch.kubernetes import archive
from cake.batch.results import WORK, TaskResult
from cake.batch.tasks import BatchTask

TASK = BatchTask(id="a", repo="https://forge.example/a.git", task="Do it")


def zipped(more=(), method=zipfile.ZIP_DEFLATED, **fields):
    result = {"version": 1} | TaskResult.of(TASK, "passed").model_dump() | fields
    files = {"result.json": json.dumps(result), "change.patch": "patch", "transcript.jsonl": ""}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as file:
        for name, data in (files | dict(more)).items():
            file.writestr(name, data)
    return packed.getvalue()


def test_an_entry_that_is_a_link_becomes_a_plain_file(tmp_path):
    link = zipfile.ZipInfo("subagent-1.jsonl")
    link.external_attr, link.compress_type = 0o120777 << 16, zipfile.ZIP_DEFLATED
    assert archive.unpack(zipped({link: "../../decoy"}), tmp_path, TASK).status == "passed"
    assert (tmp_path / "a/subagent-1.jsonl").read_text() == "../../decoy"
    assert (tmp_path / "a/change.patch").read_text() == "patch"


BAD = {
    "parent": zipped({"../b/change.patch": ""}),
    "through a name": zipped({"subagent-/../../b.jsonl": ""}),
    "other file": zipped({".envrc": ""}),
    "too large": zipped({"change.patch": "x" * 100_001}),
    "other method": zipped(method=zipfile.ZIP_BZIP2),
    "other id": zipped(id="b"),
    "other line": zipped(fingerprint="0"),
    "cost": zipped(cost={"total": "much"}),
    "check": zipped(check={"other": 1}),
    "time": zipped(seconds=float("inf")),
    "not JSON": zipped({"result.json": "["}),
    "cut": zipped()[:-30],
    "empty": b"",
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_results_leave_nothing(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archive, "MAX_BYTES", 100_000)
    out = tmp_path / "deep/out"
    with pytest.raises(archive.BadArchive):
        archive.unpack(BAD[kind], out, TASK)
    assert set((tmp_path / "deep").rglob("*")) == {out, out / WORK}


def test_the_secrets_values_are_taken_out_of_all_but_the_patch(tmp_path):
    archive.unpack(archive.without_results(TASK, "said the-secret"), tmp_path, TASK)
    (tmp_path / "a/change.patch").write_bytes(b"\xff the-secret")
    out = tmp_path / "out"
    result = archive.unpack(archive.pack(tmp_path / "a", ["the-secret"]), out, TASK)
    assert (result.status, result.error) == ("error", "said [key]")
    assert (out / "a/change.patch").read_bytes() == b"\xff the-secret"
    assert sorted(os.listdir(out / "a")) == ["change.patch", "result.json", "transcript.jsonl"]
