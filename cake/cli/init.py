"""`cake init`: writes a project's settings template, or guides the user to a first model."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import tomli_w

from cake.cli.terminal import confirmer, say
from cake.config.layers import parse_settings
from cake.config.paths import config_dir, shipped
from cake.config.project import Project, find_project
from cake.core.trust.files import TrustedFiles
from cake.core.trust.record import approve, pending_changes
from cake.errors import SetupError, explained
from cake.providers.choose import EMBEDDED_MODEL, PRESETS
from cake.providers.presets import EMBEDDED, VARIABLE_NAME, VENDORS, first_set, from_environment
from cake.store.files import write_private
from cake.text import read_typed, visible

_TEMPLATE = Path(__file__).parent.parent / "config/template.toml"
_CHOICES: dict[str, dict[str, Any]] = PRESETS | {
    EMBEDDED: {"name": EMBEDDED, "model": EMBEDDED_MODEL, "provider": EMBEDDED},
    "other": {"name": "custom", "model": None, "base_url": None},
}


@click.command("init")
@click.option("--hooks", is_flag=True, help="Also write .cake/hooks.json.example.")
@click.option("--guided", is_flag=True, help="Only add a model to your own settings, step by step.")
@click.option("--quick", is_flag=True, help="Ask nothing.")
def init_command(hooks: bool, guided: bool, quick: bool) -> None:
    """Write .cake/settings.toml, all comments. On a first run, offer to set up a model."""
    if guided and (hooks or quick):
        raise SetupError("--guided takes neither --hooks nor --quick; drop one")
    project = find_project()
    own = config_dir() / "settings.toml"
    if guided:
        _guide(own)
        return
    settings = project.cake_dir / "settings.toml"
    files = {} if hooks and os.path.lexists(settings) else {settings: _TEMPLATE.read_bytes()}
    if hooks:
        files[project.cake_dir / "hooks.json.example"] = shipped("hooks/example.json").read_bytes()
    for path in filter(os.path.lexists, files):
        raise SetupError(
            f"{path} exists, so nothing was written; edit it, "
            "or add a model with `cake init --guided`"
        )
    _create(project, files)
    offer = not quick and confirmer() and not os.path.lexists(own)
    if offer and click.confirm("You have no model yet. Set one up now?", default=True, err=True):
        _guide(own)


def _create(project: Project, files: dict[Path, bytes]) -> None:
    before = TrustedFiles(project)
    # Whatever would stop the approval, such as a link, must show before anything is written.
    before.add_cake_dir()
    pending_changes(before)
    with explained(f"write in {project.cake_dir}", SetupError):
        project.cake_dir.mkdir(exist_ok=True)
        for path, content in files.items():
            with path.open("xb") as file:
                file.write(content)
            click.echo(f"Created {visible(str(path))}")
    after = TrustedFiles(project)
    after.add_cake_dir()
    changes = pending_changes(after)
    # Only what was just written: the rest of the folder may be a stranger's.
    written = {path for path, content in files.items() if after.entries[path].data == content}
    ours = [change for change in changes if project.root / change.name in written]
    approve(after, ours)
    if len(ours) < len(changes):
        say("cake: other files in .cake are not trusted yet; review them with `cake trust`")


def _guide(path: Path) -> None:
    old = read_typed(path) if os.path.lexists(path) else ""
    known = parse_settings(old, path, Path.cwd()).top.values
    try:
        entry = _ask_for_model(lambda name: f"models.{name}" in known)
    except click.Abort:
        if confirmer():
            raise
        raise SetupError(f"the answers ran out; run this on a terminal, or edit {path}") from None
    default = "" if "default_model" in known else f'default_model = "{entry["name"]}"\n'
    # Added around the old text, so that its comments survive.
    new = f"{default}{old}\n[[models]]\n{tomli_w.dumps(entry)}"
    parse_settings(new, path, Path.cwd())
    with explained(f"write {path}", SetupError):
        write_private(path.resolve(), new.encode())
    click.echo(f"{'Updated' if old else 'Created'} {visible(str(path))}")
    if (variable := entry.get("api_key_env")) and not os.environ.get(variable):
        say(f"Put your key in the environment: export {variable}=...")
    say(f"Try it with `cake doctor{'' if default else ' --model ' + entry['name']}`.")


def _ask_for_model(taken: Callable[[str], bool]) -> dict[str, Any]:
    keyed = (name for name, vendor in VENDORS.items() if first_set(vendor.key_variables))
    choices = click.Choice(list(_CHOICES), case_sensitive=False)
    provider = click.prompt("Provider", next(keyed, None), type=choices, err=True)
    preset = from_environment(provider) if provider in VENDORS else _CHOICES[provider]
    entry = preset | {"model": _ask("Model", preset["model"], r"\S.*", "give the model's id")}
    if provider != EMBEDDED and "api_key_env" not in preset:
        advice = "give an http:// or https:// address"
        entry["base_url"] = _ask(
            "Server address", preset["base_url"], r"https?://[^\s/]\S*", advice
        )
    if provider == "other" or "api_key_env" in preset:
        entry["api_key_env"] = _ask(
            "Name of the variable that holds the key (none for no key)",
            preset.get("api_key_env", "none"),
            VARIABLE_NAME.pattern,
            "give a name such as MY_API_KEY; the key itself is never stored",
        )
    window = _ask("Context window in tokens", "auto", r"auto|[1-9]\d{0,8}", "give digits only")
    entry["context_window"] = None if window == "auto" else int(window)
    while taken(entry["name"]):
        question = f"You have a model called {entry['name']}. Name for this one"
        entry["name"] = _ask(question, None, r"[a-z0-9-]+", "use lowercase letters, digits and -")
    return {key: value for key, value in entry.items() if value not in (None, "none")}


def _ask(question: str, default: str | None, pattern: str, advice: str) -> str:
    while True:
        answer = str(click.prompt(question, default, err=True)).strip()
        if answer.isprintable() and re.fullmatch(pattern, answer):
            return answer
        say(f"Please {advice}.")
