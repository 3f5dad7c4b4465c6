"""The judge's verdicts, and the questions that follow from them, in words."""

from cake.agent.events import Decision, Question, Verdict
from cake.core.gate.events import REMEMBERABLE
from cake.text import one_line

_OUTCOMES = {
    "allow": "allowed",
    "warn": "warned",
    "block": "blocked",
    "unavailable": "judge unavailable",
    "bypassed": "NOT JUDGED",
}
_HEADINGS = {
    "block": "The judge blocked this command",
    "unavailable": "The judge is unavailable, so this command has not been judged",
    "host": "This command was refused a host",
    "push": "This command wants to push with your credentials",
    "remote": "This command wants your credentials for a remote that you have not confirmed",
}
_TITLES = {"host": "Let it connect?", "push": "Let it push?", "remote": "Is that yours?"}


def stops(verdict: Verdict) -> bool:
    """Whether the command runs only if the user allows it."""
    return verdict.verdict in ("block", "unavailable") and not verdict.overridden


def verdict_outcome(verdict: Verdict, *, approved: bool = False) -> str:
    """A few words. With `approved`, the user has allowed the command."""
    outcome = _OUTCOMES.get(verdict.verdict, verdict.verdict)
    if verdict.overridden:
        return f"{outcome}, but on the allowlist"
    return f"{outcome}, you allowed it" if approved and stops(verdict) else outcome


def verdict_line(verdict: Verdict, *, approved: bool = False) -> str:
    """The outcome, how long the judge took, and its message."""
    if verdict.verdict == "bypassed":
        return f"{verdict_outcome(verdict)} (bypassed)"
    why = f": {one_line(verdict.message, 400)}" if verdict.message else ""
    return f"{verdict_outcome(verdict, approved=approved)} ({verdict.latency_ms / 1000:.2f} s){why}"


def question_heading(question: Question) -> str:
    return _HEADINGS[question.kind]


def question_title(question: Question) -> str:
    return _TITLES.get(question.kind, "Run it anyway?")


def ways_to_allow(question: Question) -> dict[Decision, str]:
    ways: dict[Decision, str] = {
        "once": "Allow from now on" if question.kind == "remote" else "Allow once"
    }
    if question.kind in REMEMBERABLE:
        hosts = "these hosts" if question.hosts[1:] else "this host"
        what = hosts if question.kind == "host" else "exactly this command"
        ways["session"] = f"Allow {what} for this session"
        ways["project"] = f"Allow {what} for this project"
    return ways
