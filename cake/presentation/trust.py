"""Says what a project's files would be allowed to do, and what changed since the last approval."""

import difflib
import json
import os
from collections.abc import Callable, Iterator

from cake.config.layers import SettingsLayer
from cake.config.settings import ModelSettings
from cake.core.trust.config import AskTrust
from cake.core.trust.record import TrustChange
from cake.core.trust.scan import TrustScan
from cake.store.trust import AS_SERVERS
from cake.text import one_line

_MEANINGS = {
    "directories": "commands may write there",
    "git.push": "commands PUSH TO THESE REMOTES AS YOU, without a question",
    "sandbox.writable": "commands may write there",
    "sandbox.read_only": "commands may read there",
    "sandbox.sockets": "commands may use these sockets of yours",
    "sandbox.env": "commands see these variables of yours",
    "sandbox.allow_hosts": "commands reach these hosts unjudged",
    "sandbox.image": "commands run in this Docker image",
    "skills.path": "the model may read the skills there",
    "system_prompt": "this file is sent to the model as its instructions",
    "tools.bash.judge.allowlist": "these run even when the judge blocks them",
    "tools.bash.judge.rubric_file": "this file instructs the judge",
    "tools.bash.judge.fast_model": "this model lets commands past the judge",
    "tools.bash.judge.model": "this model is the judge",
}
_ALARMS = {
    ("tools.bash.judge.enabled", False): "TURNS THE JUDGE OFF",
    ("sandbox.network", "host"): "OPENS YOUR WHOLE NETWORK",
    ("sandbox.backend", "landlock"): "CHOOSES THE WEAKER SANDBOX",
}


def trust_asker(confirm: Callable[[str], bool] | None) -> AskTrust | None:
    """For `load_trusted`: words the question, and puts it through `confirm`."""
    return None if confirm is None else lambda scan, changes: confirm(trust_question(scan, changes))


def trust_question(scan: TrustScan, changes: list[TrustChange]) -> str:
    root = one_line(str(scan.files.project.root))
    return f"{root} has files that need your approval.\n\n{review(scan, changes)}\nTrust them?"


def review(scan: TrustScan, changes: list[TrustChange]) -> str:
    root = scan.files.project.root
    marks = {change.name: change.what for change in changes}
    covered = {str(path.relative_to(root)) for path in scan.files.entries}
    names = sorted((covered | set(marks)) - {AS_SERVERS})
    changes = [change for change in changes if change.name != AS_SERVERS]
    own = scan.project_settings
    layers = own.layers if own else []
    # The weightiest part comes last, next to the question.
    sections = {
        "Warnings": [*scan.warnings, *(own.warnings if own else ())],
        "Files": [f"{marks.get(name, 'approved'):9}{name}{_role(name, scan)}" for name in names],
        "Changes since your last approval": [line for each in changes for line in _diff(each)],
        "Settings": [line for layer in layers for line in _settings(layer)],
        **_programs(scan),
    }
    # One line each, so that no value can pose as a heading or hide the ones after it.
    return "\n".join(
        f"{title}:\n" + "".join(f"  {one_line(line)}\n" for line in lines)
        for title, lines in sections.items()
        if lines
    )


def _role(name: str, scan: TrustScan) -> str:
    project = scan.files.project
    entry = scan.files.entries.get(path := project.root / name)
    if entry and entry.kind == "link":
        return f" -> {os.fsdecode(entry.data)}"
    is_system_prompt = path == project.cake_dir / "system.md"
    return "  <- replaces the model's instructions" if is_system_prompt else ""


def _settings(layer: SettingsLayer) -> Iterator[str]:
    _, in_profile, profile = layer.source.partition(" [profiles.")
    prefix = f"[profiles.{profile} " if in_profile else ""
    for key, value in layer.values.items():
        if isinstance(value, ModelSettings):
            sent = f" and your ${value.api_key_env}" if value.api_key_env else ""
            sent = " and its command's key" if value.api_key_command else sent
            what = f"sends your code{sent} to {value.base_url}" if value.base_url else "is embedded"
            headers = f", with headers {value.provider_headers}" if value.provider_headers else ""
            yield f"model {value.name!r} ({value.model}) {what}{headers}"
        else:
            alarm = _ALARMS.get((key, value)) if isinstance(value, str | bool) else None
            replaces = key.startswith("url_policy.") and "your own url_policy no longer counts"
            meaning = alarm or replaces or _MEANINGS.get(key)
            shown = json.dumps(value, default=str, ensure_ascii=False)
            yield f"{prefix}{key} = {shown}" + (f"  <- {meaning}" if meaning else "")


def _programs(scan: TrustScan) -> dict[str, list[str]]:
    outside: list[str] = []
    inside: list[str] = []
    for hook in scan.hooks:
        if scan.needs_trust(hook):
            whose = "hook" if hook.from_project else "your own hook"
            line = f"{whose} on {hook.event}: {hook.command_line}"
            (inside if hook.sandboxed else outside).append(line)
    for server in scan.servers:
        if scan.needs_trust(server):
            outside.append(f"MCP server {server.name!r}: {server.summary}")
    outside += [
        f"key command of model {each.model!r}: {each.command_line}"
        for each in filter(scan.needs_trust, scan.key_commands.values())
    ]
    outside += [f"toolbox tool: {path}" for path in scan.workspace_tools]
    return {
        "Runs OUTSIDE the sandbox, with all your rights": outside,
        "Runs inside the sandbox": inside,
    }


def _diff(change: TrustChange) -> Iterator[str]:
    before, after = change.before, change.after
    if before is None or after is None:
        return
    if before.kind != after.kind:
        yield f"{change.name}: {before.kind} became {after.kind}"
    if before.text is not None and after.text is not None:
        old, new = before.text.split("\n"), after.text.split("\n")
        yield from difflib.unified_diff(old, new, change.name, change.name, n=1, lineterm="")
    elif before.sha256 != after.sha256:
        yield f"{change.name}: large or binary, so the change is not shown"
