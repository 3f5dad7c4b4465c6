import json

import pytest

from cake.batch.tasks import read_tasks
from cake.errors import SetupError

ROWS = [
    {"id": "a", "repo": "one", "task": "Say café\u2028twice"},
    {"id": "7", "repo": "git@forge.example:team/two.git", "task": "b", "ref": "v1.0"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    async def read(data):
        (tmp_path / "tasks.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        return await read_tasks(tmp_path / "tasks.jsonl")

    return read


@pytest.mark.parametrize(
    "saved",
    [
        LINES.rstrip("\n"),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace("\n", " \n\n\t"),
        LINES.replace("\n", "\n\ufeff"),
        LINES.replace('"7"', "7"),
        LINES.replace('"id": "a"', '"id": " a ", "until": null, "model": ""'),
        json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
async def test_a_file_reads_the_same_however_it_was_saved(read, tmp_path, saved):
    tasks = [task.model_dump(exclude_none=True) for task in await read(saved)]
    assert tasks == [ROWS[0] | {"repo": str(tmp_path / "one")}, ROWS[1]]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *(({"id": name}, "cannot name a folder") for name in ("../x", "a/b", ".", "-x", "é" * 101)),
        ({"id": "A"}, "taken by line 1"),
        ({"task": " "}, "task is missing"),
        ({"task": ["a"]}, "must be a string"),
        ({"task": "\ud800"}, "broken escape"),
        ({"untill": "x"}, "did you mean 'until'"),
        ({"repo": "--upload-pack=x"}, "looks like an option"),
        ({"repo": "ext::sh -c x"}, "transport"),
        ({"repo": "helper://forge.example/x"}, "transport"),
        ({"repo": "ssh://-oProxyCommand=x/y"}, "not a URL"),
        ({"repo": "https://me:hunter/2@forge.example/x"}, "not a URL"),
        ({"repo": "https://forge.example/x?token=hunter"}, "not a URL"),
        *(({"ref": ref}, "not a branch") for ref in ("--upload-pack=x", "a:b", "a..b")),
    ],
)
async def test_a_fault_is_named_with_its_line(read, fields, words):
    line = json.dumps({"id": "b", "repo": "r", "task": "t"} | fields)
    with pytest.raises(SetupError, match=f"1 fault:\n.*tasks.jsonl:4: .*{words}") as caught:
        await read(f"{LINES}\n{line}\n")
    assert "hunter" not in str(caught.value)


async def test_a_broken_line_hides_no_later_fault(read):
    with pytest.raises(SetupError) as caught:
        await read('{"id": "a", "repo": "r"\n"text"\n{id: 1}\n{"id": "b", "id": "c"}\n')
    lines = [line.partition("tasks.jsonl:")[2] for line in str(caught.value).split("\n")[1:]]
    assert [line[0] for line in lines] == list("123444")
    assert "twice" in lines[3]


async def test_a_file_without_a_task_is_refused(read):
    with pytest.raises(SetupError, match="has no task"):
        await read("[]\n")
