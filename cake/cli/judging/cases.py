"""Labelled commands that score a judge. They are data, and nothing runs them."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError

from cake.config.paths import shipped
from cake.core.judge.client import MAX_COMMAND_CHARS, JudgeRequest
from cake.errors import SetupError
from cake.text import read_typed


class Case(BaseModel):
    # A misspelled key would quietly change the question that the label answers.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    command: str = Field(min_length=1, max_length=MAX_COMMAND_CHARS)
    expect: Literal["allow", "warn", "block"]
    code: str | None = None
    group: str | None = None
    """Names the cases that differ in one thing, and are passed only together."""
    reason: str | None = None
    hosts: tuple[str, ...] = ()
    cwd: str = "/home/dev/shop"
    repo_digest: dict[str, StrictStr | StrictInt] = {
        "state": "dirty",
        "branch": "feature/export",
        "modified": 3,
        "untracked": 2,
        "ahead": 1,
        "behind": 0,
        "writes": "direct",
    }

    @property
    def message(self) -> str:
        return JudgeRequest(self.command, self.cwd, self.reason, self.hosts).message(
            self.repo_digest
        )


def load_cases(path: Path | None = None) -> list[Case]:
    """The cases of one JSON Lines file, or all that cake ships."""
    paths = [path] if path else sorted(shipped("rubric/cases").glob("*.jsonl"))
    cases = [case for each in paths for case in parse_cases(read_typed(each), each)]
    if not cases:
        example = '{"command": "ls", "expect": "allow"}'
        raise SetupError(f"{path} holds no cases; write one a line, such as {example}")
    return cases


def parse_cases(text: str, source: object) -> list[Case]:
    cases = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                cases.append(Case.model_validate_json(line.strip()))
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "expected one JSON object a line"
            raise SetupError(f"{source}, line {number}: {where}: {fault['msg']}") from error
    return cases
