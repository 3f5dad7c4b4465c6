"""Runs shell commands under a real tracker, and compares trees."""

import asyncio
import os
import stat
import subprocess
import uuid

from cake.config.project import find_project
from cake.config.settings import SandboxSettings, Settings
from cake.core.changes.review import Review
from cake.core.changes.tracker import Tracker
from cake.core.disk import Disk
from cake.core.sandbox.interface import Command
from cake.core.sandbox.launch import open_sandbox
from cake.core.sandbox.policy import writable_roots
from tests.support.docker import require_image


def sh(folder, script, check=True):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True)
    assert not check or done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


def tree(top):
    """Every path's mode and content, read without any of cake's code."""
    found = {}
    pending, locked = [str(top)], []
    while pending:
        path = pending.pop()
        mode, content = os.lstat(path).st_mode, None
        if not stat.S_ISLNK(mode) and mode & 0o500 != 0o500 and os.geteuid():
            os.chmod(path, mode | 0o500)
            locked.append((path, mode))
        if stat.S_ISDIR(mode):
            pending += [f"{path}/{name}" for name in os.listdir(path)]
        elif stat.S_ISLNK(mode):
            content = os.readlink(path)
        elif stat.S_ISREG(mode):
            with open(path, "rb") as file:
                content = file.read()
        found[os.path.relpath(path, top)] = (stat.filemode(mode), content)
    for path, mode in reversed(locked):
        os.chmod(path, mode)
    return found


class Rig:
    def __init__(self, root, backend="native"):
        self.root = root
        self.project = find_project(root)
        self.review = Review(self.project)
        self.session = None
        self.output = ""
        self.writable = ()
        self.use(backend)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Pytest's own clean-up fails on locked and very deep folders.
        with Disk() as disk:
            disk.remove_tree(str(self.root))

    def use(self, backend):
        self.backend = {"image": require_image()} if backend == "docker" else {}

    def sh(self, script):
        """What the user does."""
        return sh(self.root, script)

    def read(self, name):
        return (self.root / name).read_text()

    def tree(self):
        return tree(self.root)

    def settings(self, mode):
        sandbox = SandboxSettings(mode=mode, network="none", writable=self.writable, **self.backend)
        return Settings(sandbox=sandbox)

    def tracker(self, mode="bind", session=None, **options):
        self.session = session or str(uuid.uuid4())
        roots = writable_roots(self.project, self.settings(mode))
        return Tracker(self.project, self.session, mode, roots, **options)

    def direct(self, *scripts, session=None, check=True):
        """One prompt for each script, straight on the host. Returns the last summary."""
        tracker = self.tracker(session=session)
        for script in scripts:
            tracker.begin(script)
            sh(self.root, script, check)
            summary = tracker.finish()
        tracker.close()
        return summary

    def killed(self, script, mode="bind"):
        """A prompt whose process ends without a chance to tidy up."""
        self.session = str(uuid.uuid4())
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return
        status = 1
        try:
            tracker = self.tracker(mode, self.session)
            tracker.begin("killed")
            sh(tracker.layers[0].upper if tracker.layers else self.root, script)
            status = 0
        finally:
            os._exit(status)

    def staged(self, *scripts, mode="overlay", check=True, **options):
        """One prompt for each script, in the sandbox over an overlay."""
        tracker = self.tracker(mode, **options)
        try:
            return asyncio.run(self._prompts(tracker, mode, scripts, check))
        finally:
            tracker.close()

    async def _prompts(self, tracker, mode, scripts, check):
        sandbox = await open_sandbox(self.project, self.settings(mode), layers=tracker.layers)
        try:
            for script in scripts:
                tracker.begin(script)
                done = await sandbox.run(Command(["bash", "-ec", script], timeout=120))
                self.output = os.fsdecode(done.output)
                assert not check or done.exit_code == 0, self.output
                summary = tracker.finish()
        finally:
            await sandbox.aclose()
        return summary

    def statuses(self, *paths):
        return {file["path"]: file["status"] for file in self.review.summary(paths)["files"]}
