"""Times a large clone through cake's git relay beside a direct one, interleaved.

python -m bench.clone [--megabytes N] [--runs N] [--ssh]

It exits 1 if the clone through cake takes more than 1.5 times as long.
"""

import argparse
import asyncio
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from cake.config.project import find_project
from cake.config.settings import SandboxSettings, Settings
from cake.core.sandbox.interface import Command
from cake.core.sandbox.launch import open_sandbox
from tests.support.forge import PASSWORD, Forge, sshd
from tests.support.user import git

MOST = 1.5


def make_remote(bare, megabytes):
    git(bare.parent, "init", "-q", "--bare", "-b", "main", bare)
    files = b"".join(
        b"M 644 inline file-%d\ndata %d\n%b\n" % (number, 1 << 18, os.urandom(1 << 18))
        for number in range(4 * megabytes)
    )
    head = b"commit refs/heads/main\ncommitter A <a@cake.test> 0 +0000\ndata 0\n"
    importing = ["git", "-c", "pack.compression=1", "fast-import", "--quiet"]
    subprocess.run(importing, cwd=bare, input=head + files, check=True)


def serve(stack, home, over_ssh):
    """The remote's address and port. The server has a process of its own."""
    if over_ssh:
        port, config = stack.enter_context(sshd(home / "ssh"))
        git(home, "config", "--global", "core.sshCommand", f"ssh -F {config}")
        return f"forge:{home}/big.git", port
    forge = Forge(home)
    server = multiprocessing.get_context("fork").Process(target=forge.serve_forever)
    server.start()
    stack.callback(server.terminate)
    place = f"127.0.0.1:{forge.server_port}"
    (home / ".git-credentials").write_text(f"http://ada:{PASSWORD}@{place}\n")
    git(home, "config", "--global", "credential.helper", "store")
    return f"http://{place}/big.git", forge.server_port


async def measure(project, url, port, runs):
    settings = Settings(sandbox=SandboxSettings(allow_hosts=[f"127.0.0.1:{port}"]))
    sandbox = await open_sandbox(find_project(project), settings)
    argv = ["git", "clone", "-q", url, "copy"]

    own_work = []

    async def direct():
        await asyncio.to_thread(subprocess.run, argv, cwd=project, check=True)

    async def through_cake():
        before = time.process_time()
        done = await sandbox.run(Command(argv, 600))
        own_work.append(time.process_time() - before)
        assert done.exit_code == 0, done

    times = {direct: [], through_cake: []}
    try:
        for _ in range(runs):
            for clone, spent in times.items():
                started = time.perf_counter()
                await clone()
                spent.append(time.perf_counter() - started)
                shutil.rmtree(project / "copy")
    finally:
        await sandbox.aclose()
    return [median(spent) for spent in (*times.values(), own_work)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--ssh", action="store_true", help="over SSH, in place of HTTP")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        home = Path(scratch).resolve()
        os.environ |= {"HOME": str(home), "CAKE_DATA_DIR": f"{home}/data", "no_proxy": "127.0.0.1"}
        make_remote(home / "big.git", args.megabytes)
        url, port = serve(stack, home, args.ssh)
        git(home, "init", "-q", "project")
        git(home / "project", "remote", "add", "origin", url)
        direct, relayed, own = asyncio.run(measure(home / "project", url, port, args.runs))
    print(f"direct {direct:.2f} s, through cake {relayed:.2f} s: {relayed / direct:.2f} times")
    print(f"cake's own process took {own:.2f} CPU seconds of that")
    sys.exit(relayed > MOST * direct)


if __name__ == "__main__":
    main()
