"""Time and memory of `cake batch`: python bench/batch.py [TASKS [JOBS [FILES]]]

Each task clones a repository of FILES files, runs three judged commands and a check, and leaves a
patch, which is then applied. Run it as root: nobody else may read a sandbox's memory map.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import contenders
import psutil
from serve import ManyAtOnce, megabytes

COMMANDS = 3
TIME_LIMIT_SECONDS = 3600


def make_repository(path, files, environment):
    path.mkdir()
    for number in range(files):
        (path / f"file{number}.txt").write_text(f"line {number}\n" * 100)
    identity = ("-c", "user.name=Bench", "-c", "user.email=bench@cake.test")
    for arguments in (("init", "-q"), ("add", "-A"), (*identity, "commit", "-qm", "Start")):
        subprocess.run(["git", *arguments], cwd=path, env=environment, check=True)


def run(command, home, environment):
    """The seconds, the CPU seconds, and samples of the tasks done, memory and open files."""
    began, samples = time.monotonic(), []
    before = psutil.Process().cpu_times()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(command, cwd=home, env=environment, **quiet) as batch:
        own = 0.0
        while batch.poll() is None:
            if time.monotonic() - began > TIME_LIMIT_SECONDS:
                batch.kill()
            with suppress(psutil.Error):
                done = len(list(home.glob("out/task*")))
                own = sum(batch.cpu_times()[:2])
                samples.append((done, *megabytes(batch), batch.num_fds()))
            time.sleep(0.1)
    assert batch.returncode == 0, batch.returncode
    cpu = sum(psutil.Process().cpu_times()[2:4]) - sum(before[2:4])
    return time.monotonic() - began, cpu, own, samples


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main(count=200, jobs=4, files=100):
    model = ManyAtOnce()
    model.expect(COMMANDS)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        environment = contenders.environment(home)
        contenders.cake(home, model.origin)
        make_repository(home / "repo", files, environment)
        task = {"repo": "repo", "task": "Run the commands.", "until": "test -s log.txt"}
        lines = (json.dumps({"id": f"task{number}"} | task) for number in range(count))
        (home / "tasks.jsonl").write_text("\n".join(lines))
        command = [contenders.CAKE, "batch", "tasks.jsonl", "--out", "out", "--jobs", str(jobs)]

        seconds, cpu, own, samples = run(command, home, environment)
        again = run(command, home, environment)[0]

        (patch,) = {path.read_bytes() for path in home.glob("out/*/change.patch")}
        subprocess.run(["git", "apply"], input=patch, cwd=home / "repo", check=True)
        assert (home / "repo/log.txt").read_text().split() == list(map(str, range(COMMANDS)))
        results = [json.loads(path.read_bytes()) for path in home.glob("out/*/result.json")]
        each = sorted(result["seconds"] for result in results)
        assert len(each) == count

        print(
            f"{count} tasks, {jobs} at a time: {seconds:.1f} s; again, with all done: {again:.1f} s"
        )
        print(f"one task: median {statistics.median(each):.2f} s, longest {each[-1]:.2f} s")
        print(
            f"CPU for each: {cpu / count * 1000:.0f} ms, {own / count * 1000:.0f} of them in cake"
        )
        print("tasks done   cake MB   children MB   open files   (peaks)")
        for part in range(1, 5):
            within = [s for s in samples if (part - 1) * count <= s[0] * 4 <= part * count]
            if within:
                done, cake, children, handles = map(max, zip(*within, strict=True))
                print(f"{done:10} {cake:9.1f} {children:13.1f} {handles:12}")
        kept = size_of(home / ".local") + size_of(home / ".cache")
        print(
            f"results: {size_of(home / 'out') / count / 1000:.1f} kB each; kept elsewhere: {kept} B"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
