"""Decides whether a reviewed call may run: the judge rules, and the user may overrule."""

from collections.abc import Sequence

from cake.agent.budget import TaskBudget
from cake.agent.events import Answered, Emit, QuestionKind, Verdict
from cake.agent.hooks import HookRunner
from cake.agent.resources import SessionResources
from cake.core.gate.approvals import Approvals
from cake.core.gate.tool import JudgedCommand, Refusal
from cake.core.judge.ruling import Ruling
from cake.errors import ToolError
from cake.store.rules import RememberedApproval


class Refused(ToolError):
    """The call did not run."""

    def __init__(self, message: str, why: str, refusal: Refusal = "blocked") -> None:
        super().__init__(message)
        self.why = why
        self.refusal = refusal


class Clearance:
    def __init__(
        self,
        resources: SessionResources,
        approvals: Approvals,
        hooks: HookRunner,
        budget: TaskBudget,
        emit: Emit,
    ) -> None:
        self._resources = resources
        self._approvals = approvals
        self._hooks = hooks
        self._budget = budget
        self._emit = emit
        self._this_turn: list[Ruling | None] = []
        self._opened_once: dict[str, tuple[str, ...]] = {}

    async def clear(
        self, call_id: str, name: str, review: JudgedCommand
    ) -> tuple[tuple[str, ...], str]:
        """The hosts granted and the judge's guidance. Raises `Refused`."""
        ruling = await self._resources.judge.rule(review.command, review.reason, review.hosts)
        self._record(call_id, review, ruling)
        if ruling.permits:
            granted = review.hosts if ruling.grants_hosts and self._resources.grants_hosts else ()
        else:
            await self._appeal(call_id, name, review, ruling)
            granted = review.hosts
        self._this_turn.append(None)
        guidance = f"Judge warning: {ruling.message}\n\n" if ruling.verdict == "warn" else ""
        once = self._opened_once[call_id] = self._approvals.take_hosts(review.command)
        return (*granted, *self._approvals.open_hosts(), *once), guidance

    async def _appeal(self, call_id: str, name: str, review: JudgedCommand, ruling: Ruling) -> None:
        blocked = ruling.verdict == "block"
        if blocked and RememberedApproval(review.command, review.hosts) in self._approvals.rules():
            self._emit(Answered("remembered", call_id, "once"))
            return
        advice = ""
        if await self._may_ask(call_id, name, review.command, ruling.message):
            kind: QuestionKind = "block" if blocked else "unavailable"
            answer = await self._approvals.ask(
                kind, call_id, review.command, ruling.message, review.hosts
            )
            if self._emit != self._approvals.emit:
                self._emit(answer)  # A subagent's verdict stands in a transcript of its own.
            if answer.decision != "deny":
                return
            advice = f" The user denied it too. {answer.advice}".rstrip()
        self._this_turn.append(ruling)
        if blocked:
            raise Refused(
                f"Blocked as unsafe ({ruling.code}): {ruling.message}\nDo not reach the same effect"
                f" another way; take the safer route or tell the user.{advice}",
                f"judge block: {ruling.code}",
            )
        raise Refused(
            f"The judge is unavailable ({ruling.code}: {ruling.message}), so nothing ran."
            f" This says nothing about the command itself.{advice}",
            f"judge fail-closed: {ruling.code}",
            "unjudged",
        )

    async def offer_hosts(self, call_id: str, name: str, command: str, hosts: Sequence[str]) -> str:
        """Let the user open hosts that a command was refused. Returns words for the model."""
        reason = f"It tried to reach {', '.join(hosts)}, which nobody had granted."
        if not await self._may_ask(call_id, name, command, reason):
            return ""
        # The next run needs again what this one was allowed once, or it would never get further.
        hosts = (*self._opened_once[call_id], *hosts)
        answer = await self._approvals.ask("host", call_id, command, reason, hosts)
        if answer.decision == "deny":
            return f"\nThe user denied access to {', '.join(hosts)}. {answer.advice}".rstrip()
        return f"\nThe user has now allowed {', '.join(hosts)}. Repeat exactly the same call."

    async def _may_ask(self, call_id: str, name: str, command: str, reason: str) -> bool:
        if not self._approvals.attended:
            return False
        outcome = await self._hooks.fire(
            "PermissionRequest",
            match=name,
            tool_name=name,
            tool_use_id=call_id,
            tool_input={"command": command},
            command=command,
            reason=reason,
        )
        return outcome.blocked is None

    def _record(self, call_id: str, review: JudgedCommand, ruling: Ruling) -> None:
        self._budget.verdicts += ruling.verdict != "bypassed"
        self._budget.judge_ms += ruling.latency_ms
        self._budget.judge_usage += ruling.usage
        self._emit(
            Verdict(
                call_id=call_id,
                command=review.command,
                verdict=ruling.verdict,
                latency_ms=round(ruling.latency_ms, 1),
                usage=ruling.usage.as_record(),
                code=ruling.code,
                message=ruling.message or None,
                reason=review.reason,
                hosts=list(review.hosts) or None,
                overridden=ruling.overridden,
                remembered=ruling.remembered,
                digest=ruling.digest,
            )
        )

    def end_turn(self) -> None:
        self._opened_once.clear()
        turn, self._this_turn = self._this_turn, []
        self._budget.weigh_refusals(turn)
