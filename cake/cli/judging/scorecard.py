"""Runs `cake judge eval` and lays out its report."""

import sys
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import click

from cake.agent.resources import Operator
from cake.agent.start import ask_trust
from cake.cli.judging.evaluation import Case, Estimate, compare, evaluate, mistakes, score
from cake.cli.judging.standalone import judge_providers
from cake.cli.terminal import confirmer, say
from cake.config.options import Options
from cake.config.project import find_project
from cake.text import columns, one_line, plural

MAX_MISTAKES_SHOWN = 20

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


async def measure(
    options: Options, names: Sequence[str], cases: Sequence[Case], repeat: int, jobs: int
) -> dict[str, Any]:
    operator = Operator(say, confirmer())
    trusted = ask_trust(find_project(), options, operator)
    async with aclosing(judge_providers(trusted, operator)) as providers:
        # Both are opened first, so that a wrong second name costs no requests.
        chosen: Sequence[str | None] = names or (None,)
        clients = [await providers.for_judge(trusted, name) for name in chosen]
        with click.progressbar(
            length=len(cases) * repeat * len(clients),
            label="Judging",
            show_pos=True,
            file=sys.stderr,
            hidden=not sys.stderr.isatty(),
        ) as bar:
            runs = [await evaluate(c, cases, repeat, jobs, lambda: bar.update(1)) for c in clients]
    judges = [
        {"name": c.model.name, "model": c.model.model, **score(run), "mistakes": mistakes(run)}
        for c, run in zip(clients, runs, strict=True)
    ]
    comparison = compare(*runs) if len(runs) == 2 else None
    return {"cases": len(cases), "repeat": repeat, "judges": judges, "comparison": comparison}


def as_text(report: dict[str, Any]) -> str:
    judges = report["judges"]
    table = [["", *(judge["name"] for judge in judges)]]
    table += [
        [label, *(_cell(judge[key], form) for judge in judges)]
        for key, (label, form) in _ROWS.items()
    ]
    size = f"{plural(report['cases'], 'case')}, {plural(report['repeat'], 'request')} each"
    lines = [f"{size}. Brackets hold 95% intervals.", "", *columns(table, 3)]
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
        got = f"{case['got'][0]['verdict']}, not {case['expect']}"
        lines.append(f"  {got:<24}{one_line(case['command'], 74)}")
    if len(wrong) > MAX_MISTAKES_SHOWN:
        lines.append(f"  and {len(wrong) - MAX_MISTAKES_SHOWN} more; --json lists all")
    return lines
