import json
from pathlib import Path

import pytest

from tests.support.model import bash


class Tasks:
    """A tasks file in the user's home. The model runs each task's text as a command, then stops."""

    def __init__(self, user, model):
        self.user, self.model = user, model
        self.file, self.out = user.home / "tasks.jsonl", user.home / "out"
        self.begun = []
        """The text of each task that reached the model."""
        self.before_agent = lambda text: None
        """May give a reply in place of the usual one."""
        self._answer, model.answer = model.answer, self.answer

    def answer(self, body):
        if not body.get("tools"):
            return self._answer(body)
        texts = [m["content"] for m in body["messages"] if m["role"] == "user"]
        text = next(each for each in texts if "RUN " in each).partition("RUN ")[2].split("\n")[0]
        if (reply := self.before_agent(text)) is not None:
            return reply
        if any(message["role"] == "tool" for message in body["messages"]):
            return "Done."
        self.begun.append(text)
        return bash(text)

    def write(self, **lines):
        """Each is a command, or the fields of a line with the command under `run`."""
        rows = []
        for name, line in lines.items():
            fields = dict(line) if isinstance(line, dict) else {"run": line}
            rows.append(
                {"id": name, "repo": "project", "task": f"RUN {fields.pop('run')}"} | fields
            )
        self.file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(self, *flags, **more):
        return self.user.cake("batch", self.file, "--out", self.out, *flags, **more)

    def start(self, *flags, **more):
        return self.user.start("batch", self.file, "--out", self.out, *flags, **more)

    def result(self, name):
        return json.loads((self.out / name / "result.json").read_text())

    def patch(self, name) -> Path:
        return self.out / name / "change.patch"


@pytest.fixture
def tasks(user, model, repo):
    return Tasks(user, model)
