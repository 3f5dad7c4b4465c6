"""`cake memory` and `cake rules`: the notes and the approvals remembered for this project."""

import click

from cake.cli.flags import listing_group
from cake.cli.terminal import confirmer, say
from cake.config.project import find_project
from cake.errors import SetupError, explained
from cake.store.rules import load_rules, save_rules
from cake.text import one_line, visible
from cake.tools.memory import notes_path, read_notes, write_notes

memory_command = listing_group(
    "memory", "List, edit or clear the notes that the model keeps about this project."
)

rules_command = listing_group(
    "rules", "List or revoke the commands and hosts that you allowed for this project."
)


@memory_command.command("list")
def list_notes() -> None:
    """Print the notes."""
    if notes := read_notes(find_project()):
        click.echo(visible(notes))
    else:
        say("This project has no notes.")


@memory_command.command("edit")
def edit_notes() -> None:
    """Open the notes in $VISUAL or $EDITOR."""
    project = find_project()
    path = notes_path(project)
    with explained(f"write {path}", SetupError):
        if not path.exists():
            write_notes(project, "")
    click.edit(filename=str(path))
    read_notes(project)  # Report a fault now rather than at the next run.


@memory_command.command("clear")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
def clear_notes(yes: bool) -> int:
    """Delete the notes."""
    project = find_project()
    path = notes_path(project)
    if not path.exists():
        say("This project has no notes.")
        return 0
    confirm = None if yes else confirmer()
    if confirm and not confirm(f"Delete all notes on {project.root}?"):
        return 1
    with explained(f"delete {path}", SetupError):
        path.unlink()
    say("Deleted this project's notes.")
    return 0


@rules_command.command("list")
def list_rules() -> None:
    """Each rule, with its number."""
    rules = load_rules(find_project())
    for number, rule in enumerate(rules, 1):
        click.echo(f"{number}. {one_line(str(rule))}")
    if not rules:
        say("No approvals are remembered for this project.")


@rules_command.command("revoke")
@click.argument("number", type=int)
def revoke_rule(number: int) -> None:
    """Forget one rule. Running sessions stop using it at once."""
    project = find_project()
    rules = load_rules(project)
    if not 1 <= number <= len(rules):
        raise SetupError(f"there is no rule {number}; `cake rules` lists them")
    revoked = rules.pop(number - 1)
    save_rules(project, rules)
    click.echo(f"Revoked {one_line(str(revoked))}")
