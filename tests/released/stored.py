"""Packs what a released cake stores, and unpacks it for the current one to open.

    python -m tests.released.stored PATH/TO/RELEASED/cake tests/released/VERSION.tar.gz

Stored records hold absolute paths, so every cake here sees its home at the same place.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.model import ScriptedModel, bash, call

HOME = "/mnt"
_AT_HOME = (
    f'mount --bind "$0" {HOME} && cd {HOME}/project &&'
    f' exec unshare --user --map-user={os.getuid()} --map-group={os.getgid()} "$@"'
)
_TAR = ["tar", "--xattrs", "--xattrs-include=user.*", "--numeric-owner"]
_REMEMBER = """
from cake.config.project import find_project
from cake.store.rules import Rule, save_rules
save_rules(find_project(), [Rule("make deploy", ("deploy.test",)), Rule(None, ("docs.test",))])
"""


class Home:
    def __init__(self, folder, cake, model):
        self.folder, self.project, self._cake = folder, folder / "project", cake
        (folder / ".config/cake").mkdir(parents=True, exist_ok=True)
        (folder / ".config/cake/settings.toml").write_text(
            f'[[models]]\nname = "scripted"\nmodel = "scripted-1"\nbase_url = "{model.url}"\n'
        )

    def run(self, *argv):
        done = subprocess.run(
            ["unshare", "--map-root-user", "--mount", "sh", "-c", _AT_HOME, self.folder, *argv],
            env={"HOME": HOME, "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def cake(self, *args):
        return self.run(self._cake, *args)

    def session(self, prompt):
        """The start of the id of the session that began with `prompt`."""
        lines = self.cake("sessions", "list").splitlines()
        return next(line.split()[0] for line in lines if prompt in line)


def unpack(archive, folder):
    # With the times of now, since cake prunes what is two weeks old.
    options = ["--touch", "--no-same-owner", "--same-permissions"]
    subprocess.run([*_TAR, *options, "-xzf", archive, "-C", folder], check=True)


def fill(home, model, python):
    home.project.mkdir()
    home.run(
        "sh",
        "-ec",
        "git config --global user.name Ada; git config --global user.email ada@cake.test;"
        "git init -qb main --template=; mkdir .cake docs; echo .env > .gitignore;"
        "echo one > a.txt; echo two > b.txt; echo guide > docs/guide.md; echo A=1 > .env;"
        "printf '[limits]\\nmax_turns = 77\\n' > .cake/settings.toml;"
        "git add -A; git commit -qm Start",
    )
    home.cake("trust", "--yes")
    home.cake("schedule", "add", "nightly", "0 3 * * *", "mend the tests", "--tz", "Europe/Oslo")
    home.run(python, "-P", "-c", _REMEMBER)
    edit = "echo edited >> a.txt; rm .env; echo new > new.txt; git add -A; git commit -qm Edit"
    model.script(bash(edit), call("Remember", text="Tests need no network."), "I edited it.")
    home.cake("edit directly")
    model.script(bash("echo staged >> b.txt; rm -r docs; mkdir docs; echo faq > docs/faq.md"))
    home.cake("--sandbox-mode", "overlay", "stage a change")


def main(cake, archive):
    with tempfile.TemporaryDirectory() as folder, ScriptedModel() as model:
        fill(Home(Path(folder), cake, model), model, Path(cake).with_name("python"))
        kept = [".gitconfig", ".local/share/cake", "project"]
        # The kernel's scratch folder is remade at each mount.
        subprocess.run(
            [*_TAR, "--exclude=work/work", "-czf", archive, "-C", folder, *kept], check=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
