"""Tells the model which wall a command or a file tool ran into, and which setting opens it.

A command's text and output are only hints: nothing is decided by them. Of the host, a note may tell
that a variable is set, that a program is on PATH and that git signs, and nothing about its files.
"""

import errno
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from cake.core.entries import CLOCK_TICK_NS
from cake.core.sandbox.interface import Command
from cake.core.sandbox.path_notes import TEMPORARY, PathNotes, Trouble
from cake.core.sandbox.paths import inside
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.shell_words import SimpleCommand, command_text, named_path, simple_commands
from cake.core.sandbox.variable_notes import VariableNotes

LAST_BYTES = 8192
_LINES_READ = 40
_MOST_NOTES = 3

_ERRORS: dict[int, Trouble] = {
    errno.ENOENT: "missing",
    errno.EROFS: "read-only",
    errno.EBUSY: "busy",
    errno.EACCES: "denied",
    errno.EPERM: "denied",
}
_TROUBLES: dict[Trouble, re.Pattern[str]] = {
    "read-only": re.compile(r"read-only file ?system|erofs"),
    "busy": re.compile(r"resource busy|ebusy"),
    "denied": re.compile(r"permission denied|operation not permitted|eacces"),
    "missing": re.compile(r"no such file|enoent|directory nonexistent"),
}
_MISSING_IN_OTHER_WORDS = re.compile(
    r"not exist|n't exist|not found|not a valid|not appear to be|not a git repo"
    r"|(cannot|can't|could not|couldn't|unable to|failed to) (find|open|read|access|load|connect)"
)
# A pipe or a later command may hide a failure. Without one of these, the output is not looked at.
_PLAIN_ERRORS = (b"No such ", b"Read-only file", b"resource busy", b"ion denied", b"not found")
_PLAIN_WALLS = (": Read-only file system", ": Device or resource busy")
_OFFLINE = re.compile(
    r"network is unreachable|could not resolve host|temporary failure in name resolution"
    r"|name or service not known|enetunreach|eai_again"
)
_CROSS_DEVICE = re.compile(r"invalid cross-device link|exdev")
_SOCKET_REFUSED = re.compile(r"\[errno 13\] permission denied$|socket|connect|bind|listen")
_NO_AGENT = re.compile(r"authentication agent|connecting to agent|permission denied \(publickey")
_NO_LFS_LOGIN = re.compile(
    r"batch request: |batch response: .*(credentials|auth)|git credentials for \S+ not found"
)
_NOT_SIGNED = re.compile(r"failed to sign|unable to sign|couldn't load public key|signingkey")
_NO_PROGRAM = re.compile(
    r"(?:sh: (?:line )?\d+: |^)([\w.+-]+): (?:command )?not found$|spawn ([\w.+-]+) ENOENT"
    r"|env: .([\w.+-]+).: No such file| ([\w.+-]+): command not found$"
)
_PATH = re.compile(r"(?<![^\s\0'\"`‘’:,()])[^\s\0'\"`‘’:,()]*[/.][^\s\0'\"`‘’:,()]*")  # noqa: RUF001
_QUOTED_PATH = re.compile(r"['\"‘`]((?:~|\.\.)?/[^'\"’`\0]+)['\"’`]")  # noqa: RUF001
_GIT_UNSAVED = re.compile(r"error: could not write config file .*: Device or resource busy")

# What a command's text must hold for its words to be read, even if it printed no error.
_NOTABLE = re.compile(
    r"~|HOME|\.\.(?![\w.])| /(?!dev/|usr/|bin/|etc/|proc/|tmp/\w)"
    r"|-g\b|global|(?:pipx|tool|go) install|--user|worktree|kill|pgrep|pidof|ps "
)
_GLOBAL_INSTALL = re.compile(
    r"(npm|pnpm|bun) (?=(.* )?(i|install|add)\b)(.* )?(-g|--global)\b|yarn global add"
    r"|(pipx|uv tool|cargo|go) install(?!.* --(list|root|help))|(\S+ -m )?pip3? install.* --user"
)
_GLOBAL_GIT_OPTION = re.compile(r"git config (set )?--global (--add |--replace-all )?[^-\s]\S* \S")
_SIGNED = {
    "commit": re.compile(r"git( -[cC] \S+)* (commit|merge|rebase|revert|cherry-pick|am)( |$)"),
    "tag": re.compile(r"git( -[cC] \S+)* tag (-[amf]|--annotate|[^-])"),
}
_NOTHING_TO_SIGN = {"--abort", "--dry-run", "--ff-only", "--no-commit", "--no-gpg-sign", "--help"}
_LISTERS = {"ls", "find", "tree", "du", "grep", "rg", "fd"}
_READERS = {"cat", "head", "tail", "test", "[", "[[", "stat", "ls", "find", "source", ".", "wc"}
_WRITERS = {"cp", "mv", "mkdir", "touch", "tee", "install", "rsync"}
_STARTUP_FILES = {".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile", ".zshenv"}
_TO_SIGN = (
    'The user can sign afterwards or, for an SSH key, list "$SSH_AUTH_SOCK" in `[sandbox] sockets`.'
)


class WallNotes:
    def __init__(self, policy: Policy, backend: str, environment: Mapping[str, str]) -> None:
        """`environment` is the one inside."""
        self._policy = policy
        self._backend = backend
        self._mounted = backend != "landlock"
        self._home = Path(environment.get("HOME", policy.home))
        self._paths = PathNotes(policy, backend, self._home)
        self._variables = VariableNotes(environment, policy.provider_keys)
        self._workspace = str(policy.workspace)
        self._store = str(policy.home_store or "")
        self._home_changed = 0
        self._home_names: set[str] | None = None
        self._told_of_processes = False
        self._hidden_names = {path.name for path in policy.hide}

    def begin(self) -> int:
        """Call it before a command, and pass the result to `after_command`."""
        if self._home_names is None:
            self._new_in_home()
        return time.time_ns() - CLOCK_TICK_NS

    def after_command(
        self, command: Command, output: bytes, *, failed: bool, since: int
    ) -> list[str]:
        text, output = command_text(command.argv), output[-LAST_BYTES:]
        lines = []
        if failed or any(words in output for words in _PLAIN_ERRORS):
            lines = [
                line[-400:] for line in output.decode(errors="replace").splitlines()[-_LINES_READ:]
            ]
        commands = []
        if lines or self._is_notable(text) or (failed and "/tmp/" in text):
            commands = simple_commands(text, self._policy.cwd, self._home)
        notes = self._by_output(lines, text, commands, failed) if lines else []
        if commands and not notes:
            notes = [note for each in commands for note in self._by_words(each, failed, since)]
        notes += self._variables.about(text, lines if failed else [], command.env, failed=failed)
        if (new := self._new_in_home()) and not notes:
            notes = [self._paths.named(self._home / n, f"~/{n}", 0, written=True) for n in new]
        return [note for note in dict.fromkeys(notes) if note][:_MOST_NOTES]

    def after_error(self, error: OSError, name: str, *, writing: bool) -> str | None:
        trouble = _ERRORS.get(error.errno or 0)
        path = Path(os.path.normpath(self._policy.cwd / name))
        if trouble == "denied" and not writing and not self._paths.is_outside(path):
            trouble = "missing"  # No wall against writing is to blame.
            if self._paths.is_outside(self._paths.follow(path)):
                trouble = "denied"
        return self._paths.failed(path, name, trouble) if trouble else None

    def after_file_tool(self, name: str, *, written: bool) -> str | None:
        path = self._paths.follow(Path(os.path.normpath(self._policy.cwd / name)))
        if not written:
            notes = self._paths.in_part(path, name), self._paths.hidden_below(path)
            return self._paths.concealed(path, name) or " ".join(filter(None, notes)) or None
        self._new_in_home()
        return self._written(path, name)

    def _is_notable(self, text: str) -> bool:
        return bool(
            _NOTABLE.search(text.replace(self._workspace, "."))
            or any(name in text for name in self._hidden_names)
            or (self._policy.unsigned and "git" in text)
        )

    def _new_in_home(self) -> list[str]:
        """What a script put at the top of the private home, apart from tools' own dot files."""
        try:
            changed = os.stat(self._store).st_mtime_ns if self._store else 0
            if changed == self._home_changed:
                return []
            names = set(os.listdir(self._store))
        except OSError:
            return []
        new = names - self._home_names if self._home_names is not None else set()
        self._home_changed, self._home_names = changed, names
        return sorted(name for name in new if name in _STARTUP_FILES or name[0] != ".")

    def _by_output(
        self, lines: list[str], text: str, commands: list[SimpleCommand], failed: bool
    ) -> list[str | None]:
        if self._mounted and any(map(_GIT_UNSAVED.search, lines)):
            return [
                "The sandbox keeps git's configuration read-only, so no option, remote or upstream "
                "was saved. The rest, such as a branch's rename, checkout or push, may have taken "
                "effect: see `git status`. Name the remote and branch in each command, and set an "
                "option with `git -c name=value`. Only the user can save them."
            ]
        notes = (
            self._missing_program(line, text, failed)
            or (self._by_wording(line, text) if failed else None)
            or self._by_path(line, text, commands, failed)
            for line in dict.fromkeys(lines)
        )
        return list(filter(None, notes))

    def _missing_program(self, line: str, text: str, failed: bool) -> str | None:
        if not (found := _NO_PROGRAM.search(line)):
            return None
        name = found[found.lastindex or 0]
        if name == "sudo" and name in text and shutil.which(name):
            return self._no_sudo()
        if not (failed or name in text) or "PATH=" in text:
            return None
        if self._backend == "docker":
            return (
                "Commands run in a container, which has the image's programs and not the host's. "
                "The user can choose another with `cake sandbox build --base` or `--sandbox-image`."
            )
        if not (program := shutil.which(name)):
            return None
        # Through a link in the project, this would say whether any file of the host's exists.
        if inside(Path(program).absolute(), self._policy.writable):
            return None
        real = Path(program).resolve()
        if note := self._paths.concealed(real, name):
            return note
        if self._paths.is_outside(real) or self._paths.is_outside(Path(program)):
            return (
                f"{name} is on the user's PATH, in a folder that the sandbox does not show. The "
                "user can list that folder in `[sandbox] read_only`."
            )
        return None

    def _by_wording(self, line: str, text: str) -> str | None:
        lower = line.lower()
        if _NO_LFS_LOGIN.search(lower):
            return (
                "cake's git relay does not carry Git LFS, so LFS has no login here. "
                "GIT_LFS_SKIP_SMUDGE=1 checks out without the large files. The user can run "
                "`git lfs pull`, or a push that needs LFS, outside cake."
            )
        if _OFFLINE.search(lower):
            return self._offline()
        if _CROSS_DEVICE.search(lower):
            return self._cross_device()
        if lower.startswith("sudo: ") and "not found" not in lower:
            return self._no_sudo()
        if _NO_AGENT.search(lower) and self._variables.is_withheld("SSH_AUTH_SOCK"):
            return (
                "The user's ssh-agent and keys are outside the sandbox. The user can list "
                '"$SSH_AUTH_SOCK" in `[sandbox] sockets`.'
            )
        if _NOT_SIGNED.search(lower) and "git" in text and not self._variables.has("SSH_AUTH_SOCK"):
            return f"The user's signing keys are outside the sandbox. {_TO_SIGN}"
        if not self._mounted and re.search(r"kill.*not permitted", lower):
            return "The sandbox may signal only its own processes. Only the user can end others."
        closed = not self._mounted and self._policy.network != "host" and "/" not in line
        if closed and _TROUBLES["denied"].search(lower) and _SOCKET_REFUSED.search(lower):
            return (
                "If a socket was refused: Landlock alone closes every TCP port but the proxy's, "
                "on this machine too. The user can pass `--sandbox-network host`."
            )
        return None

    def _by_path(
        self, line: str, text: str, commands: list[SimpleCommand], failed: bool
    ) -> str | None:
        lower = line.lower()
        trouble = next((kind for kind, words in _TROUBLES.items() if words.search(lower)), None)
        if not trouble and not (failed and _MISSING_IN_OTHER_WORDS.search(lower)):
            return None
        cwd = commands[-1].cwd if commands else self._policy.cwd
        programs = {each.words[0] for each in commands if each.words}
        given = {word for each in commands for word in each.words}
        plain = line.replace("unix://", " ").replace("file://", " ")
        # The first path on such a line is often the program's own.
        for name in [*_QUOTED_PATH.findall(plain)[::-1], *_PATH.findall(plain)[::-1]]:
            name = name if name.endswith("..") else name.rstrip(".")
            if name.startswith("//") or not (path := named_path(name, cwd, self._home)):
                continue
            if not (failed or line.endswith(_PLAIN_WALLS) or (path.name or "/") in text):
                continue  # As likely to be data, such as an old log.
            if not trouble and not (name in given or inside(path, self._places())):
                continue  # Such as the path of a URL.
            if trouble == "denied" and name in programs and not self._paths.is_outside(path):
                return self._paths.concealed(path, name)  # It is not executable.
            if note := self._paths.failed(path, name, trouble or "missing"):
                return note
        # A name without a slash or a dot is not taken for a path.
        creating = trouble == "denied" and failed and re.search(r"cannot (touch|create)", lower)
        if trouble and cwd and "/" not in line and (trouble == "read-only" or creating):
            return self._paths.failed(cwd, ".", trouble)
        return None

    def _places(self) -> list[Path]:
        """Where people keep files."""
        usual = map(Path, ("/var", "/run", "/mnt", "/media", "/srv"))
        return [*usual, *TEMPORARY, self._policy.home, self._policy.workspace.parent]

    def _by_words(self, command: SimpleCommand, failed: bool, since: int) -> Iterator[str | None]:
        program = os.path.basename(command.words[0]) if command.words else ""
        line = " ".join([program, *command.words[1:]])
        if not failed:
            yield self._private_effect(line)
            yield self._unsigned(line, command.words)
        yield self._own_processes(program, line, failed)

        arguments = [] if program in ("echo", "printf", "cd", "export") else command.words[1:]
        if program in ("grep", "rg", "sed", "awk"):  # Their first argument is a pattern.
            arguments = [word for word in arguments if not word.startswith("-")][1:]
        written = list(command.targets)
        if not failed and (program in _WRITERS or line.startswith("git worktree add")):
            written += arguments[-1:] if program in ("cp", "mv", "rsync", "install") else arguments
        cwd = None if "-C" in arguments or program == "ln" else command.cwd
        for name in dict.fromkeys([*arguments, *command.targets]):
            if not (path := named_path(name, cwd, self._home)):
                continue
            if name in written:
                if not failed or self._paths.changed_in_home(path, since):
                    yield self._written(path, name, lasting=program == "git")
            elif partial := self._paths.in_part(path, name):
                yield partial if program in _LISTERS else None
            elif inside(path, self._policy.hidden) or (
                inside(path, [self._home]) and not re.search(r"[*?{\s]", name)
            ):
                yield self._paths.named(path, name, since, written=False)
            elif program in _READERS and self._mounted and self._paths.is_outside(path):
                # Nothing can be made outside the private folders, so there it is surely missing.
                private = inside(path, [*TEMPORARY, Path("/run")]) or self._backend == "docker"
                if not private or (failed and program in ("test", "[", "[[")):
                    yield self._paths.not_shown(path, name)

    def _written(self, path: Path, name: str, *, lasting: bool = False) -> str | None:
        if inside(path, [self._home]):
            return self._paths.named(path, name, 0, written=True)
        around = self._policy.workspace.parent
        beside = name.startswith("..") or (path.parent == around and around not in TEMPORARY)
        if self._mounted and (beside or lasting) and inside(path, TEMPORARY):
            return self._paths.kept_private(name, "/tmp") if self._paths.is_outside(path) else None
        return None

    def _private_effect(self, line: str) -> str | None:
        if inside(self._policy.home, self._policy.writable):
            return None
        if _GLOBAL_INSTALL.match(line):
            return (
                "This was installed in the sandbox's private home, for commands here. To have it "
                "in their own shell, the user must install it there."
            )
        if _GLOBAL_GIT_OPTION.match(line):
            return (
                "This changed the git configuration in the sandbox's private home, for this "
                "session. Only the user can change their own."
            )
        return None

    def _unsigned(self, line: str, words: list[str]) -> str | None:
        for kind in self._policy.unsigned:
            if _SIGNED[kind].match(line) and _NOTHING_TO_SIGN.isdisjoint(words):
                return (
                    f"The user's git signs each {kind}, but one made in the sandbox is unsigned, "
                    f"since the keys stay outside. {_TO_SIGN}"
                )
        return None

    def _own_processes(self, program: str, line: str, failed: bool) -> str | None:
        by_name = program in ("pgrep", "pkill", "killall", "pidof")
        missed = failed and (by_name or re.match(r"kill( -\w+)* \d+$", line))
        if self._told_of_processes or not self._mounted:
            return None
        if not (missed or re.match(r"ps (-?a[ux]|-[eA])", line)):
            return None
        self._told_of_processes = True
        return (
            "The sandbox sees only the processes that were started in it. Only the user can list "
            "or end their own."
        )

    def _no_sudo(self) -> str:
        way = "to run this outside"
        if self._backend == "docker":
            way = "for an image that has what you need (`--sandbox-image`)"
        return f"Nothing gains privileges in the sandbox, so sudo cannot work. Ask the user {way}."

    def _offline(self) -> str | None:
        route = "through its HTTP proxy"
        if self._mounted:
            route = "over TCP, and bare addresses may need its HTTP proxy"
        return {
            "none": "The sandbox has no network. The user can pass `--sandbox-network judged`.",
            "judged": (
                "The sandbox reaches only the hosts named in the call's `hosts` or in `[sandbox] "
                f"allow_hosts`, {route}. For other traffic the user can pass "
                "`--sandbox-network host`."
            ),
        }.get(self._policy.network)

    def _cross_device(self) -> str | None:
        if self._policy.layers:
            return (
                "An overlay cannot rename a directory that existed before the session. Use `mv`, "
                "which copies it, and `git add -A` in place of `git mv`."
            )
        if not self._mounted:
            return None
        return "The project, /tmp and the home are separate mounts; use `mv` or `cp` between them."
