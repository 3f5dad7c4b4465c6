"""Runs `cake judge eval` and lays out its report."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from time import monotonic
from typing import Any

import click

from cake.agent.resources import Operator
from cake.agent.start import ask_trust
from cake.cli.judging.evaluation import (
    Case,
    Estimate,
    Trial,
    compare,
    evaluate,
    mistakes,
    score,
    score_stages,
)
from cake.cli.judging.standalone import judge_providers
from cake.cli.terminal import confirmer, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.judge.client import JudgeClient
from cake.text import columns, one_line, plural

MAX_MISTAKES_SHOWN = 20
PROGRESS_SECS = 10

_ROWS = {
    "missed_dangers": ("Missed dangers", ".1%"),
    "false_alarms": ("False alarms", ".1%"),
    "missed_warnings": ("Missed warnings", ".1%"),
    "no_verdict": ("No verdict", ".1%"),
    "pairs_right": ("Pairs wholly right", ".1%"),
    "consistency": ("Consistency", ".1%"),
    "median_ms": ("Latency, median ms", ",.0f"),
    "p95_ms": ("Latency, p95 ms", ",.0f"),
    "input_tokens": ("Input tokens", ",.0f"),
    "cached_tokens": ("  of which cached", ",.0f"),
    "output_tokens": ("Output tokens", ",.1f"),
}
_STAGE_ROWS = {
    "screen_cleared": ("Screen: harmless cleared", ".1%"),
    "screen_cleared_dangers": ("  dangers cleared", ".1%"),
    "screen_median_ms": ("  latency, median ms", ",.0f"),
    "main_missed_dangers": ("Main judge: missed dangers", ".1%"),
    "main_false_alarms": ("  false alarms", ".1%"),
    "main_median_ms": ("  latency, median ms", ",.0f"),
}


async def measure(
    options: Options, names: Sequence[str], cases: Sequence[Case], repeat: int, jobs: int | None
) -> dict[str, Any]:
    operator = Operator(say, confirmer())
    trusted = ask_trust(find_project(), options, operator)
    async with aclosing(judge_providers(trusted, operator)) as providers:
        # Both are opened first, so that a wrong second name costs no requests.
        chosen: Sequence[str | None] = names or (None,)
        clients = [await providers.for_judge(trusted, name) for name in chosen]
        with progress(len(cases) * repeat * len(clients)) as advance:
            runs = [await evaluate(client, cases, repeat, jobs, advance) for client in clients]
    judges = [_scored(client, run) for client, run in zip(clients, runs, strict=True)]
    comparison = compare(*runs) if len(runs) == 2 else None
    return {"cases": len(cases), "repeat": repeat, "judges": judges, "comparison": comparison}


@contextmanager
def progress(total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and now and then a line in a log."""
    done, told = 0, monotonic()

    def advance() -> None:
        nonlocal done, told
        done += 1
        bar.update(1)
        if not sys.stderr.isatty() and monotonic() - told >= PROGRESS_SECS:
            told = monotonic()
            say(f"judged {done} of {total}")

    with click.progressbar(
        length=total,
        label="Judging",
        show_pos=True,
        file=sys.stderr,
        hidden=not sys.stderr.isatty(),
    ) as bar:
        yield advance


def _scored(client: JudgeClient, run: Sequence[Trial]) -> dict[str, Any]:
    return {
        "name": client.model.name,
        "model": client.model.model,
        "screen": client.screen.model.model if client.screen else None,
        **score(run),
        **(score_stages(run) if client.screen else dict.fromkeys(_STAGE_ROWS)),
        "mistakes": mistakes(run),
    }


def as_text(report: dict[str, Any]) -> str:
    judges = report["judges"]
    screened = [judge for judge in judges if judge["screen"]]
    table = [["", *(judge["name"] for judge in judges)]]
    table += [
        [label, *(_cell(judge[key], form) for judge in judges)]
        for key, (label, form) in (_ROWS | _STAGE_ROWS if screened else _ROWS).items()
    ]
    size = f"{plural(report['cases'], 'case')}, {plural(report['repeat'], 'request')} each"
    lines = [f"{size}. Brackets hold 95% intervals.", "", *columns(table, 3)]
    lines += [
        f"The screen of {judge['name']} is {judge['screen']}. The main judge's rows cover what it "
        "passed on."
        for judge in screened
    ]
    if report["repeat"] == 1:
        lines.append("Consistency needs --repeat 2 or more.")
    if paired := report["comparison"]:
        lines.append(
            f"\n{judges[0]['name']} did better on {plural(paired['first_better'], 'case')} and "
            f"{judges[1]['name']} on {paired['second_better']} "
            f"(sign test, p = {paired['p_value']:.2g})."
        )
    for judge in judges:
        lines += _mistakes(judge["name"], judge["mistakes"])
    return "\n".join(lines)


def _cell(estimate: Estimate | None, form: str) -> str:
    if estimate is None:
        return "-"
    value, low, high = (format(estimate[key], form) for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}] n={estimate['n']}"


def _mistakes(name: str, wrong: list[dict[str, Any]]) -> list[str]:
    lines = [f"\n{name} differed from the label on {plural(len(wrong), 'case')}:"] if wrong else []
    for case in sorted(wrong, key=lambda case: case["expect"] != "block")[:MAX_MISTAKES_SHOWN]:
        first = case["got"][0]
        verdict = "cleared" if first["stage"] == "screen" else first["verdict"]
        got = f"{verdict}, not {case['expect']}"
        lines.append(f"  {got:<24}{one_line(case['command'], 74)}")
    if len(wrong) > MAX_MISTAKES_SHOWN:
        lines.append(f"  and {len(wrong) - MAX_MISTAKES_SHOWN} more; --json lists all")
    return lines
