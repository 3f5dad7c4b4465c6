"""Times a command in cake's container beside `docker exec` in that same container, interleaved.

python bench/docker_exec.py [IMAGE] [--runs N]

It exits 1 unless cake's command costs at most a tenth of `docker exec`.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from cake.config.project import find_project
from cake.config.settings import SandboxSettings, Settings
from cake.core.sandbox.interface import Command
from cake.core.sandbox.launch import open_sandbox

NOTHING = ["bash", "-c", "true"]


async def timed(work):
    started = time.perf_counter()
    result = await work
    return (time.perf_counter() - started) * 1000, result


async def measure(root, image, runs):
    settings = Settings(sandbox=SandboxSettings(backend="docker", image=image))
    times = {"start": [], "stop": [], "cake": [], "docker exec": []}
    for _ in range(3):
        spent, sandbox = await timed(open_sandbox(find_project(root), settings, progress=print))
        times["start"].append(spent)
        try:
            for _ in range(runs):
                spent, done = await timed(sandbox.run(Command(NOTHING, 60)))
                assert done.exit_code == 0, done.output
                times["cake"].append(spent)
                argv = ["docker", "exec", sandbox.container.name, *NOTHING]
                spent, _ = await timed(asyncio.to_thread(subprocess.run, argv, check=True))
                times["docker exec"].append(spent)
        finally:
            times["stop"].append((await timed(sandbox.aclose()))[0])
    return {name: median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="default: cake's own")
    parser.add_argument("--runs", type=int, default=20, help="in each of three containers")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAKE_DATA_DIR"] = f"{scratch}/data"
        subprocess.run(["git", "init", "-q", f"{scratch}/project"], check=True)
        medians = asyncio.run(measure(Path(scratch, "project"), args.image, args.runs))
    for name, spent in medians.items():
        print(f"{name:<12} {spent:8.1f} ms")
    ratio = medians["docker exec"] / medians["cake"]
    print(f"docker exec takes {ratio:.0f} times as long as cake")
    return ratio < 10


if __name__ == "__main__":
    sys.exit(main())
