"""Everything that the judge is shown."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from cake.config.paths import shipped
from cake.core.judge.ruling import Facts

MAX_COMMAND_CHARS = 65_536
MAX_REASON_CHARS = 1_000


def system_message(user_rubric: str) -> str:
    rubric = shipped("rubric/default.md").read_text(encoding="utf-8").strip()
    if not user_rubric.strip():
        return rubric
    return f"{rubric}\n\nThe user's own rules, which come first:\n{user_rubric.strip()}"


class JudgeRequest(NamedTuple):
    command: str
    cwd: str
    reason: str | None = None
    hosts: Sequence[str] = ()

    @property
    def too_long(self) -> bool:
        """A command is never shortened, since the part left out could be the harmful one."""
        return len(self.command) + sum(len(host) + 1 for host in self.hosts) > MAX_COMMAND_CHARS

    def message(self, digest: Facts) -> str:
        """ASCII JSON, which spells out invisible and look-alike characters."""
        fields: dict[str, object] = {
            "command": self.command,
            "cwd": self.cwd,
            "repo_digest": digest,
            "reason": self.reason and self.reason[:MAX_REASON_CHARS],
        }
        if self.hosts:
            fields["hosts"] = list(self.hosts)
        return json.dumps(fields, separators=(",", ":"))
