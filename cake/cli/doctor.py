"""`cake doctor`: what holds on this machine, and how to fix what does not."""

import asyncio
import json
import platform
import sys
from typing import Any

import click

from cake import __version__
from cake.agent.resources import Operator
from cake.agent.start import ask_trust
from cake.cli.flags import json_flag, make_options, sandbox_flags, settings_flags
from cake.cli.judging.quick_check import check_judge
from cake.cli.probes import WALLS, try_overlay, try_walls
from cake.cli.terminal import confirmer, say
from cake.config.project import find_project
from cake.config.settings import Settings
from cake.core.sandbox.backends import landlock_only
from cake.errors import CakeError, SandboxError, SetupError
from cake.extensions.key_command import KeyCommands
from cake.providers.check import check_models
from cake.text import visible

Report = dict[str, Any]
_MARKS = {"holds": "ok", "open": "open", "gap": "gap", "broken": "FAIL"}
_JUDGE_MARKS = {"sound": "ok", "weak": "WEAK", "unavailable": "FAIL"}
_SOCKET_ABI = landlock_only.WEAK_WALLS["unix-sockets"].since_abi


@click.command()
@json_flag("Print one JSON object.")
@click.option("--no-models", is_flag=True, help="Try the walls only, and send no request.")
@settings_flags
@sandbox_flags
def doctor_command(as_json: bool, no_models: bool, **flags: Any) -> int:
    """Try each wall and model for real.

    Exits 3 if no sandbox can be built, 1 if a wall or a model fails or the judge is too weak, and
    otherwise 0.
    """
    options = make_options(flags)
    if options.apply_on_success or options.add_dir:
        raise SetupError("doctor works on a scratch project; drop --apply-on-success and --add-dir")
    trusted = ask_trust(find_project(), options, Operator(say, confirmer()))
    report = asyncio.run(_examine(trusted.settings, None if no_models else KeyCommands(trusted)))
    report["judge"] = None
    if any(model["role"] == "judge" and model["ok"] for model in report["models"]):
        report["judge"] = asyncio.run(check_judge(trusted, Operator()))
        report["ok"] &= report["judge"]["state"] == "sound"
    click.echo(json.dumps(report) if as_json else visible("\n".join(_lines(report))))
    if report["error"]:
        return SetupError.exit_code
    return 0 if report["ok"] else CakeError.exit_code


async def _examine(settings: Settings, keys: KeyCommands | None = None) -> Report:
    """Without `keys`, no model is tried."""
    abi = landlock_only.running_abi() if sys.platform == "linux" else 0
    report: Report = {
        "version": __version__,
        "system": f"{platform.system()} {platform.release()}",
        "landlock_abi": abi,
        "backend": None,
        "error": None,
        "walls": [],
        "overlay": None,
    }
    try:
        try:
            report |= await _examine_walls(settings)
        except landlock_only.NamespacesRefused as error:
            # Show what the user would be accepting.
            report["error"] = str(error)
            weaker = settings.sandbox.model_copy(update={"backend": "landlock", "strict": False})
            report |= await _examine_walls(settings.model_copy(update={"sandbox": weaker}))
    except (SandboxError, OSError) as error:
        report["error"] = report["error"] or str(error)
    checks = await check_models(settings, keys.key_for) if keys else []
    report["models"] = [each._asdict() for each in checks]
    staging_fails = settings.sandbox.mode != "bind" and not (report["overlay"] or {}).get("ok")
    report["ok"] = not (
        report["error"]
        or staging_fails
        or any(wall["state"] == "broken" for wall in report["walls"])
        or not all(model["ok"] for model in report["models"])
    )
    return report


async def _examine_walls(settings: Settings) -> Report:
    backend, holds, abi = await try_walls(settings, say)
    gaps = landlock_only.landlock_gaps(abi) if backend == "landlock" else {}
    if abi < _SOCKET_ABI:
        gaps["project-sockets"] = (
            "connect to a socket that one of your programs has in the project or another granted "
            f"folder; closing that takes Landlock ABI {_SOCKET_ABI}"
        )
    walls = []
    for name, held in holds.items():
        weak = landlock_only.WEAK_WALLS.get(name)
        shared = settings.sandbox.network == "host" and (
            (weak and weak.network) or (name == "abstract-sockets" and backend != "landlock")
        )
        if held:
            state, detail = "holds", ""
        elif backend == "none" or shared:
            flag = "--sandbox-network host" if shared else "--sandbox danger-full-access"
            state, detail = "open", f"opened by {flag}"
        elif name in gaps:
            state, detail = "gap", f"a command can {gaps[name]}"
        else:
            state, detail = "broken", "do not leave cake alone here; try another --sandbox-backend"
        walls.append({"name": name, "promise": WALLS[name], "state": state, "detail": detail})
    try:
        await try_overlay(settings)
        overlay = {"ok": True, "detail": ""}
    except SandboxError as error:
        overlay = {"ok": False, "detail": str(error).partition("\n")[0]}
    return {"backend": backend, "walls": walls, "overlay": overlay}


def _lines(report: Report) -> list[str]:
    def row(mark: str, subject: str, detail: str) -> str:
        return f"  {mark:<5} {subject}{f': {detail}' if detail else ''}"

    landlock = f"Landlock ABI {report['landlock_abi']}" if report["landlock_abi"] else "no Landlock"
    lines = [f"cake {report['version']} on {report['system']}, {landlock}"]
    if report["error"]:
        lines += ["", f"No sandbox: {report['error']}"]
    if report["walls"]:
        lines += ["", f"Walls (backend: {report['backend']})"]
        lines += [row(_MARKS[w["state"]], w["promise"], w["detail"]) for w in report["walls"]]
        overlay = report["overlay"]
        lines.append(
            row("ok" if overlay["ok"] else "no", "Writes can be staged", overlay["detail"])
        )
    if not report["error"] and any(wall["state"] == "gap" for wall in report["walls"]):
        advice = "Use a newer kernel, or keep such sockets outside the project and the grants."
        if report["backend"] == "landlock":
            advice = "For fewer gaps, use --sandbox-backend native where it works, or docker."
        lines += ["", advice]
    if report["models"]:
        lines += ["", "Models"]
        for model in report["models"]:
            subject = f"{model['role']} ({model['model']})"
            mark = "warn" if model["doubtful"] else "ok" if model["ok"] else "FAIL"
            lines.append(row(mark, subject, model["detail"]))
    if judge := report.get("judge"):
        lines.append(row(_JUDGE_MARKS[judge["state"]], "the judge's verdicts", judge["detail"]))
    return lines
