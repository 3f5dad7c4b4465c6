"""Times snapshots and listings against `cp -a` and `find`: python bench/changes.py [FILES...]

Exits 1 if a target is missed. Times are the best of several interleaved runs with warm caches.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from cake.config.project import Project
from cake.core.changes.review import Review
from cake.core.changes.store.scan import COARSEST_TICK_NS
from cake.core.changes.tracker import Tracker

RUNS = 3
FILES_PER_FOLDER = 20
MAX_REPEAT_RATIO = 3
MAX_LISTING_GROWTH = 2
MAX_RECORDING_GROWTH = 3


def file_name(index: int) -> str:
    folder = index // FILES_PER_FOLDER
    return f"package{folder // 50}/module{folder % 50}/file{index}.py"


def make_tree(root: Path, files: int) -> None:
    chance = random.Random(0)
    for index in range(files):
        path = root / file_name(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("line = 0\n" * int(chance.lognormvariate(5.5, 1)))
    # Files this fresh are read again by every snapshot, whatever `stat` says.
    time.sleep(COARSEST_TICK_NS / 1e9)


def seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def run(*command: object) -> None:
    subprocess.run([str(part) for part in command], stdout=subprocess.DEVNULL, check=True)


def snapshot_seconds(project: Project) -> float:
    tracker = Tracker(project, "snapshot", "bind", [project.root], lingers=lambda: False)
    spent = seconds(tracker.begin, "bench")
    tracker.close()
    return spent


def recording_seconds(project: Project) -> dict[str, float]:
    """What a step costs for a call that edits one file, within a prompt and as a prompt."""
    tracker = Tracker(project, "command", "bind", [project.root], lingers=lambda: False)
    tracker.begin("bench")

    def call() -> None:
        with tracker.writing("call"), (project.root / file_name(1)).open("a") as file:
            file.write("added = 1\n")

    def lone_call() -> None:
        tracker.begin("bench", may_skip_scan=True)
        call()
        assert tracker.finish(may_skip_scan=True).changed == 1

    spent = {"record a call": min(seconds(call) for _ in range(20))}
    tracker.finish(may_skip_scan=True)
    spent["record an API call"] = min(seconds(lone_call) for _ in range(20))
    tracker.close()
    return spent


def listing_seconds(project: Project, mode: str, changed: int) -> float:
    session = f"{mode}-{changed}"
    tracker = Tracker(project, session, mode, [project.root])
    tracker.begin("bench")
    for index in range(changed):
        name = file_name(index * 5)
        # Writing to the upper layer is what the kernel does for a mounted overlay.
        target = (tracker.layers[0].upper if tracker.layers else project.root) / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text((project.root / name).read_text() + "added = 1\n")
    assert tracker.finish().changed == changed
    tracker.close()
    return min(seconds(Review(project, session).summary) for _ in range(RUNS))


def measure(scratch: Path, files: int) -> dict[str, float]:
    root, data = scratch / "tree", scratch / "data"
    os.environ["CAKE_DATA_DIR"] = str(data)
    project = Project(root, root)
    make_tree(root, files)
    rounds = []
    for index in range(RUNS):
        shutil.rmtree(data, ignore_errors=True)
        rounds.append(
            {
                "first snapshot": snapshot_seconds(project),
                "repeat snapshot": snapshot_seconds(project),
                "find -printf": seconds(run, "find", root, "-printf", "%s %T@ %p\n"),
                "cp -a": seconds(run, "cp", "-a", root, scratch / f"copy{index}"),
            }
        )
    best = {name: min(each[name] for each in rounds) for name in rounds[0]}
    best |= recording_seconds(project)
    for mode in ("overlay", "bind"):
        for changed in (10, min(1000, files // 5)):
            best[f"list {changed} in {mode}"] = listing_seconds(project, mode, changed)
    return best


def main() -> int:
    results = {}
    for files in map(int, sys.argv[1:] or (500, 250_000)):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
            results[files] = measure(Path(scratch).resolve(), files)
        print(f"{files:,} files")
        for name, spent in results[files].items():
            print(f"  {name:24}{spent * 1000:9.1f} ms")
    small, large = results[min(results)], results[max(results)]
    ratios = [
        (f"list 10 in {mode}, large tree / small", large[key] / small[key], MAX_LISTING_GROWTH)
        for mode in ("overlay", "bind")
        for key in [f"list 10 in {mode}"]
    ]
    for key in ("record a call", "record an API call"):
        ratios.append((f"{key}, large tree / small", large[key] / small[key], MAX_RECORDING_GROWTH))
    for files, best in results.items():
        repeat = best["repeat snapshot"] / best["find -printf"]
        ratios.append((f"repeat / find, {files:,} files", repeat, MAX_REPEAT_RATIO))
        ratios.append(
            (f"first / cp -a, {files:,} files", best["first snapshot"] / best["cp -a"], 1)
        )
    for name, ratio, limit in ratios:
        print(f"{name:42}{ratio:5.2f}  {'within' if ratio <= limit else 'MISSES'} {limit}")
    return int(any(ratio > limit for _, ratio, limit in ratios))


if __name__ == "__main__":
    sys.exit(main())
