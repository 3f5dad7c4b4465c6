"""Decides whether a judged call may run: the judge rules, and the user may overrule."""

import asyncio
import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, get_args

from cake.config.project import Project
from cake.core.gate.events import (
    REMEMBERABLE,
    REMEMBERED,
    Answered,
    Decision,
    EmitGateEvent,
    Json,
    Question,
    QuestionKind,
    Refusal,
    Verdict,
)
from cake.core.gate.tool import JudgedCommand
from cake.core.judge.judge import Judge
from cake.core.judge.verdict import Ruling
from cake.core.sandbox.interface import UserAnswer, UserQuestion
from cake.core.sandbox.network.addresses import ApprovedHost, StandingHost, is_local
from cake.errors import CakeError, ToolError
from cake.providers.conversation import ToolCall, Usage
from cake.store.rules import RememberedApproval, load_rules, save_rules

# Counted over recent turns, not in a row, so that a harmless command between tries resets nothing.
_TURNS_WATCHED = 10
_REFUSAL_LIMITS = {
    "block": (
        4,
        "stopped because the judge blocked the model's commands in {count} turns. Run the command"
        " yourself, or add it to [tools.bash.judge] allowlist. The last reason: {last}",
        "",
    ),
    "unavailable": (
        3,
        "stopped because the judge was unavailable in {count} turns ({last}). Nothing ran"
        " unjudged; check it with `cake doctor`",
        ", then go on with cake {}",
    ),
}


class Refused(ToolError):
    """The call did not run. `why` is a few words, and `advice` is for the model alone."""

    def __init__(
        self, cause: str, why: str, refusal: Refusal = "blocked", advice: str = ""
    ) -> None:
        super().__init__(cause + advice)
        self.cause = cause
        self.why = why
        self.refusal = refusal


class HookDecision(Protocol):
    blocked: str | None
    updated_input: dict[str, Any] | None
    context: list[str]


class GateHooks(Protocol):
    def matches(self, event: str, name: str | None = None) -> bool: ...

    async def fire(
        self, event: str, *, match: str | None = None, **fields: Any
    ) -> HookDecision: ...


class DeniedCall(NamedTuple):
    tool: str
    call_id: str
    why: str


class TaskRulings:
    """What the judge has cost one task, its subagents included, and what was refused in it."""

    def __init__(self) -> None:
        self.verdicts = 0
        self.latency_ms = 0.0
        self.usage = Usage()
        self.denials: list[DeniedCall] = []
        self._recent: deque[Sequence[Ruling | None]] = deque(maxlen=_TURNS_WATCHED)

    def count(self, ruling: Ruling) -> None:
        self.verdicts += ruling.verdict != "bypassed"
        self.latency_ms += ruling.latency_ms
        self.usage += ruling.usage

    def weigh_refusals(self, turn: Sequence[Ruling | None]) -> None:
        """`turn` has each judged call's refusal, or `None`. Too many of them end the task."""
        if turn:
            self._recent.append(turn)
        for verdict, (limit, message, advice) in _REFUSAL_LIMITS.items():
            turns = [[r for r in past if r and r.verdict == verdict] for past in self._recent]
            if len(refused := list(filter(None, turns))) >= limit:
                text = message.format(count=limit, last=refused[-1][-1].message)
                raise CakeError(text, resume_advice=advice)

    def as_record(self) -> Json:
        return {
            "verdicts": self.verdicts,
            "latency_ms": round(self.latency_ms),
            "usage": self.usage.as_record(),
        }


@dataclass
class Caller:
    """The session or the subagent that makes calls, for the length of one task."""

    emit: EmitGateEvent
    hooks: GateHooks
    rulings: TaskRulings
    id: str = ""
    turn: list[Ruling | None] = field(default_factory=list)
    """For each judged call of this turn, the ruling that refused it, or `None`."""

    def end_turn(self) -> None:
        turn, self.turn = self.turn, []
        self.rulings.weigh_refusals(turn)


class Permit(NamedTuple):
    """What one call may do."""

    hosts: tuple[str, ...] = ()
    hosts_once: tuple[str, ...] = ()
    """Those of `hosts` that the user opened for this run alone."""
    guidance: str = ""
    """The judge's warning, for the model."""


class Permissions:
    """One for a session and all its subagents."""

    def __init__(
        self,
        project: Project,
        judge: Judge,
        emit: EmitGateEvent,
        *,
        patience: float | None,
        judge_grants_hosts: bool,
    ) -> None:
        """`emit` is the top session's, where the user is listening.

        `patience` is how many seconds a question waits: 0 for nobody there, `None` for ever.
        """
        self._project = project
        self._judge = judge
        self._emit = emit
        self._patience = patience
        self._judge_grants_hosts = judge_grants_hosts
        self._session_rules: list[RememberedApproval] = []
        self._hosts_once: dict[str, tuple[str, ...]] = {}
        self._open: dict[str, tuple[Question, asyncio.Future[Answered]]] = {}
        self._one_at_a_time = asyncio.Lock()

    def prefetch(self, judged: JudgedCommand) -> None:
        self._judge.prefetch(judged.command, judged.reason, judged.hosts)

    async def permit(self, caller: Caller, call: ToolCall, judged: JudgedCommand) -> Permit:
        """Raises `Refused`."""
        ruling = await self._judge.rule(judged.command, judged.reason, judged.hosts)
        caller.rulings.count(ruling)
        caller.emit(verdict_event(call.call_id, judged, ruling))
        if ruling.permits:
            granted = judged.hosts if ruling.grants_hosts and self._judge_grants_hosts else ()
        else:
            await self._overrule(caller, call, judged, ruling)
            granted = judged.hosts
        caller.turn.append(None)
        guidance = f"Judge warning: {ruling.message}\n\n" if ruling.verdict == "warn" else ""
        once = self._hosts_once.pop(judged.command, ())
        remembered = [host for rule in self.rules() if rule.command is None for host in rule.hosts]
        approved = (*map(StandingHost, remembered), *map(ApprovedHost, once))
        return Permit((*granted, *approved), once, guidance)

    async def offer_hosts(
        self,
        caller: Caller,
        call: ToolCall,
        command: str,
        permit: Permit,
        refused: Sequence[str],
        is_needed: bool,
    ) -> tuple[str, bool]:
        """Let the user open refused hosts. Returns words for the model, and whether they did."""
        if not is_needed:
            advice = "\nIt succeeded without {}. If that is needed after all, name it in `hosts`."
            return "" if self._patience == 0 else advice.format(", ".join(refused)), False
        reason = f"It tried to reach {', '.join(refused)}, which nobody had granted."
        if local := [host for host in refused if is_local(host)]:
            reason += f" Allowing {', '.join(local)} lets it use what runs there on this machine."
        # The next run needs again what this one was allowed once, or it would never get further.
        hosts = (*permit.hosts_once, *refused)
        if (answer := await self._ask(caller, call, "host", command, reason, hosts)) is None:
            return "", False
        if answer.decision == "deny":
            return (
                f"\nThe user denied access to {', '.join(hosts)}. {answer.advice}".rstrip(),
                False,
            )
        return f"\nThe user has now allowed {', '.join(hosts)}. Repeat exactly the same call.", True

    async def ask_meanwhile(
        self, caller: Caller, call: ToolCall, command: str, kind: UserQuestion, reason: str
    ) -> UserAnswer | None:
        """A question that comes up while the command runs. No verdict or rule answers it."""
        answer = await self._ask(caller, call, kind, command, reason, ())
        return answer and UserAnswer(answer.decision != "deny", answer.advice)

    @property
    def may_open_hosts(self) -> bool:
        """Whether the judge, the user or an earlier answer could grant one."""
        return (
            self._judge_grants_hosts
            or self._patience != 0
            or any(rule.hosts for rule in self.rules())
        )

    @property
    def open_questions(self) -> list[Question]:
        return [question for question, _ in self._open.values()]

    def rules(self) -> list[RememberedApproval]:
        # Read each time, so that `cake rules revoke` reaches a running session.
        return [*load_rules(self._project), *self._session_rules]

    def revoke(self, rule: RememberedApproval) -> None:
        self._session_rules = [kept for kept in self._session_rules if kept != rule]
        save_rules(self._project, [kept for kept in load_rules(self._project) if kept != rule])

    def answer(self, question_id: str, decision: Decision, advice: str = "") -> None:
        if question_id not in self._open or self._open[question_id][1].done():
            raise CakeError("that question is no longer open")
        if decision not in get_args(Decision):
            raise CakeError(f"a decision is one of: {', '.join(get_args(Decision))}")
        question, waiting = self._open[question_id]
        if question.kind == "unavailable" and decision in ("session", "project"):
            raise CakeError("a command that was never judged can be allowed once, not remembered")
        if question.kind not in REMEMBERABLE and decision in ("session", "project"):
            raise CakeError("this question takes only once or deny")
        waiting.set_result(Answered(question_id, question.call_id, decision, advice))

    async def _overrule(
        self, caller: Caller, call: ToolCall, judged: JudgedCommand, ruling: Ruling
    ) -> None:
        """Raises `Refused` unless the user allows the call, now or by a remembered answer."""
        blocked = ruling.verdict == "block"
        if blocked and RememberedApproval(judged.command, judged.hosts) in self.rules():
            caller.emit(Answered(REMEMBERED, call.call_id, "once"))
            return
        advice = ""
        kind: QuestionKind = "block" if blocked else "unavailable"
        answer = await self._ask(caller, call, kind, judged.command, ruling.message, judged.hosts)
        if answer:
            if caller.emit != self._emit:
                caller.emit(answer)  # A subagent's verdict stands in a transcript of its own.
            if answer.decision != "deny":
                return
            advice = f" The user denied it too. {answer.advice}".rstrip()
        caller.turn.append(ruling)
        if blocked:
            raise Refused(
                f"Blocked as unsafe ({ruling.code}): {ruling.message}",
                f"judge block: {ruling.code}",
                advice="\nDo not reach the same effect another way;"
                f" take the safer route or tell the user.{advice}",
            )
        raise Refused(
            f"The judge is unavailable ({ruling.code}: {ruling.message}), so nothing ran."
            " This says nothing about the command itself.",
            f"judge fail-closed: {ruling.code}",
            "unjudged",
            advice,
        )

    async def _ask(
        self,
        caller: Caller,
        call: ToolCall,
        kind: QuestionKind,
        command: str,
        reason: str,
        hosts: tuple[str, ...],
    ) -> Answered | None:
        """`None` if nobody is there, or a hook forbids the question."""
        if self._patience == 0:
            return None
        outcome = await caller.hooks.fire(
            "PermissionRequest",
            match=call.name,
            tool_name=call.name,
            tool_use_id=call.call_id,
            tool_input={"command": command},
            command=command,
            reason=reason,
        )
        if outcome.blocked is not None:
            return None
        question = Question(str(uuid.uuid4()), call.call_id, kind, command, reason, list(hosts))
        answer = Answered(question.question_id, call.call_id, "deny")
        async with self._one_at_a_time:
            waiting = asyncio.get_running_loop().create_future()
            self._open[question.question_id] = question, waiting
            try:
                self._emit(question)
                # Not wait_for, which drops an interrupt that comes together with the answer.
                async with asyncio.timeout(self._patience):
                    answer = await waiting
            except TimeoutError:
                pass
            finally:
                del self._open[question.question_id]
                self._emit(answer)
        self._remember(question, answer.decision)
        return answer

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


def verdict_event(call_id: str, judged: JudgedCommand, ruling: Ruling) -> Verdict:
    return Verdict(
        call_id=call_id,
        command=judged.command,
        verdict=ruling.verdict,
        latency_ms=round(ruling.latency_ms, 1),
        usage=ruling.usage.as_record(),
        code=ruling.code,
        message=ruling.message or None,
        reason=judged.reason,
        hosts=list(judged.hosts) or None,
        overridden=ruling.overridden,
        remembered=ruling.remembered,
        digest=ruling.digest,
        stage=ruling.stage,
    )
