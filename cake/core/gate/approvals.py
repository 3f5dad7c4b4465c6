"""Asks the user about what the judge or the proxy refused, and remembers the answers."""

import asyncio
import uuid
from typing import get_args

from cake.agent.events import Answered, Decision, Emit, Question, QuestionKind
from cake.config.project import Project
from cake.errors import CakeError
from cake.store.rules import RememberedApproval, load_rules, save_rules


class Approvals:
    def __init__(self, project: Project, emit: Emit, patience: float | None) -> None:
        """`patience` is how many seconds a question waits: 0 for nobody there, `None` for ever."""
        self._project = project
        self.emit = emit
        """The top session's, where the user is listening."""
        self._patience = patience
        self._session_rules: list[RememberedApproval] = []
        self._hosts_once: dict[str, tuple[str, ...]] = {}
        self._open: dict[str, tuple[Question, asyncio.Future[Answered]]] = {}
        self._one_at_a_time = asyncio.Lock()

    @property
    def attended(self) -> bool:
        return self._patience != 0

    @property
    def open_questions(self) -> list[Question]:
        return [question for question, _ in self._open.values()]

    def rules(self) -> list[RememberedApproval]:
        # Read each time, so that `cake rules revoke` reaches a running session.
        return [*load_rules(self._project), *self._session_rules]

    def revoke(self, rule: RememberedApproval) -> None:
        self._session_rules = [kept for kept in self._session_rules if kept != rule]
        save_rules(self._project, [kept for kept in load_rules(self._project) if kept != rule])

    def open_hosts(self) -> list[str]:
        return [host for rule in self.rules() if rule.command is None for host in rule.hosts]

    def take_hosts(self, command: str) -> tuple[str, ...]:
        """The hosts that the user opened for one more run of `command`."""
        return self._hosts_once.pop(command, ())

    async def ask(
        self,
        kind: QuestionKind,
        call_id: str,
        command: str,
        reason: str,
        hosts: tuple[str, ...],
    ) -> Answered:
        question = Question(str(uuid.uuid4()), call_id, kind, command, reason, list(hosts))
        answer = Answered(question.question_id, call_id, "deny")
        async with self._one_at_a_time:
            waiting = asyncio.get_running_loop().create_future()
            self._open[question.question_id] = question, waiting
            try:
                self.emit(question)
                # Not wait_for, which drops an interrupt that comes together with the answer.
                async with asyncio.timeout(self._patience):
                    answer = await waiting
            except TimeoutError:
                pass
            finally:
                del self._open[question.question_id]
                self.emit(answer)
        self._remember(question, answer.decision)
        return answer

    def answer(self, question_id: str, decision: Decision, advice: str = "") -> None:
        if question_id not in self._open or self._open[question_id][1].done():
            raise CakeError("that question is no longer open")
        if decision not in get_args(Decision):
            raise CakeError(f"a decision is one of: {', '.join(get_args(Decision))}")
        question, waiting = self._open[question_id]
        if question.kind == "unavailable" and decision in ("session", "project"):
            raise CakeError("a command that was never judged can be allowed once, not remembered")
        waiting.set_result(Answered(question_id, question.call_id, decision, advice))

    def _remember(self, question: Question, decision: Decision) -> None:
        rules = [RememberedApproval(question.command, tuple(question.hosts))]
        if question.kind == "host":
            rules = [RememberedApproval(None, (host,)) for host in question.hosts]
            if decision == "once":
                self._hosts_once[question.command] = tuple(question.hosts)
        if decision == "session":
            self._session_rules += rules
        elif decision == "project":
            save_rules(self._project, [*load_rules(self._project), *rules])
