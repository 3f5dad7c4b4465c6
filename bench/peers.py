"""Times cake beside Codex and mini-swe-agent, interleaved, against a model that answers at once.

python bench/peers.py PEERS [--runs N]

docs/performance.md says how to fill PEERS. Run it with the Python that cake is installed in.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import contenders
import psutil
from instant_model import EDITED, EDITS, InstantModel

COMMANDS = 20
THINKING_SECS = 0.5
MODES = ("bind", "overlay")
API_PROGRAM = """
import asyncio, sys, time
from cake.api import Options, open_workspace

async def main(mode, path, commands):
    async with open_workspace(options=Options(sandbox_mode=mode)) as workspace:
        for number in range(int(commands)):
            for command in (f"echo {number} > {path}", f"echo {number}"):
                assert (await workspace.run(command)).exit_code == 0
            print(time.perf_counter())

asyncio.run(main(*sys.argv[1:]))
"""
# The least that a judged command can cost with these libraries: two requests and a shell.
FLOOR_PROGRAM = """
import asyncio, os, sys, time
import httpx

async def main(url, commands):
    transport = httpx.AsyncHTTPTransport()
    for number in range(int(commands)):
        for body in (b"x" * 6000, b"x" * 3000 + b"repo_digest"):
            request = httpx.Request("POST", url, content=body)
            await (await transport.handle_async_request(request)).aread()
        os.waitpid(os.posix_spawn("/bin/bash", ["bash", "--norc", "-c", ":"], os.environ), 0)
        print(time.perf_counter())

asyncio.run(main(*sys.argv[1:]))
"""


class Bench:
    def __init__(self, scratch, peers):
        self.model = InstantModel()
        self.scratch = scratch
        self.environment = contenders.environment(scratch)
        self.small = self.repository("small", 50)
        self.agents = {
            "cake": contenders.cake(scratch, self.model.origin),
            "Codex": contenders.codex(scratch, self.model.origin, peers),
            "mini-swe-agent": contenders.mini(scratch, self.model.origin, peers),
        }

    def repository(self, name, files):
        root = self.scratch / name
        for number in range(files):
            path = root / f"package{number // 100}/module{number}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"VALUE = {number}\n" * 40)
        # Git re-reads every file that is as young as the index, which no real checkout suffers.
        time.sleep(1.1)
        identity = ("-c", "user.name=Bench", "-c", "user.email=bench@cake.test", "-c", "gc.auto=0")
        for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
            self.timed(["git", *identity, *step], root)
        return root

    def timed(self, argv, cwd, watch=None):
        with tempfile.TemporaryFile() as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            started = time.perf_counter()
            process = subprocess.Popen(argv, cwd=cwd, env=self.environment, **streams)
            if watch:
                watch(process)
            if process.wait():
                log.seek(0)
                sys.exit(f"{argv} failed:\n{log.read().decode()[-2000:]}")
            return started, time.perf_counter()

    def task(self, agent, commands, cwd=None, thinking=0.0, watch=None, edit=None, flags=()):
        """Milliseconds to the first request, between requests, and in all."""
        self.model.expect(commands, thinking, edit)
        started, ended = self.timed([*self.agents[agent], *flags], cwd or self.small, watch)
        assert f"ran-{1000 + commands}".encode() in self.model.last_body, f"{agent} ran nothing"
        assert agent != "cake" or self.model.verdicts >= commands, "a command went unjudged"
        gaps = [(b - a - thinking) * 1000 for a, b in pairwise(self.model.arrivals)]
        return (self.model.arrivals[0] - started) * 1000, gaps, (ended - started) * 1000

    def edits_and_commands(self, root, mode, edit):
        """Milliseconds for each edit with the command after it."""
        (root / EDITED).unlink(missing_ok=True)
        _, gaps, _ = self.task("cake", COMMANDS, root, edit=edit, flags=["--sandbox-mode", mode])
        assert b"Error:" not in self.model.last_body, "an edit failed"
        return [one + other for one, other in zip(gaps[2::2], gaps[3::2], strict=True)]

    def edits_through_api(self, root, mode):
        """The same through `cake.api`. As in `cake mcp serve`, each call is a task of its own."""
        (root / EDITED).unlink(missing_ok=True)
        return self.gaps(root, API_PROGRAM, mode, EDITED)

    def floor(self):
        self.model.expect(COMMANDS)
        return self.gaps(self.small, FLOOR_PROGRAM, f"{self.model.origin}/v1/chat/completions")

    def gaps(self, root, program, *arguments):
        """Milliseconds between the times that a program prints."""
        argv = [sys.executable, "-c", program, *arguments, str(COMMANDS)]
        times = subprocess.check_output(argv, cwd=root, env=self.environment).split()
        return [(float(b) - float(a)) * 1000 for a, b in pairwise(times)]

    def peak_memory(self, agent):
        """MiB resident in all of an agent's processes. Sampling slows it, so nothing is timed."""
        samples = []

        def sample(process):
            root = psutil.Process(process.pid)
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [root, *root.children(recursive=True)]
                    samples.append(sum(member.memory_info().rss for member in family))

        self.task(agent, COMMANDS, watch=sample)
        return max(samples) / 2**20

    def program(self, *argv):
        started, ended = self.timed(argv, self.small)
        return (ended - started) * 1000


def measure(bench, runs):
    samples = defaultdict(list)
    python, cake = sys.executable, contenders.CAKE
    for agent in bench.agents:
        bench.task(agent, 2)
    for _ in range(runs):
        for agent in bench.agents:
            first, gaps, whole = bench.task(agent, COMMANDS)
            samples[agent, "first"].append(first)
            samples[agent, "each"].append(sum(gaps[1:]) / len(gaps[1:]))
            samples[agent, "whole"].append(whole)
            samples[agent, "bytes"].append(bench.model.first_size)
            samples[agent, "memory"].append(bench.peak_memory(agent))
        samples["floor"] += bench.floor()
    bench.program(cake, "exec", "--", "echo changed >> package0/module0.py")
    for _ in range(runs * 3):
        samples["click"].append(bench.program(python, "-c", "import click"))
        for words in ("--help", "sessions list", "diff"):
            samples[words].append(bench.program(cake, *words.split()))
    _, gaps, _ = bench.task("cake", 1010)
    samples["10th"], samples["1000th"] = gaps[1:20], gaps[990:1009]
    large = bench.repository("large", 50_000)
    bench.task("cake", 1, large)
    samples["large"] = bench.task("cake", 10, large)[1][1:]
    samples["large, thinking"] = bench.task("cake", 10, large, THINKING_SECS)[1][1:]
    samples["small, thinking"] = bench.task("cake", 10, None, THINKING_SECS)[1][1:]
    for size, root in (("100", bench.repository("hundred", 100)), ("50,000", large)):
        for mode in MODES:
            for edit in EDITS:
                samples[size, mode, edit] = bench.edits_and_commands(root, mode, edit)
            samples[size, mode, "the API"] = bench.edits_through_api(root, mode)
    return {name: median(values) for name, values in samples.items()}


def report(got, agents):
    columns = ("first", "each", "whole", "memory", "bytes")
    print("| | First request, ms | Each further command, ms | 20 commands, ms ", end="")
    print("| Peak memory, MiB | First request, bytes |\n|---|---|---|---|---|---|")
    for agent in agents:
        figures = (f"{got[agent, name]:,.{int(name == 'each')}f}" for name in columns)
        print(f"| {agent} | {' | '.join(figures)} |")
    print("\n| Measure | cake | Against | Ratio | Target | |\n|---|---|---|---|---|---|")
    for title, ours, theirs, target in (
        ("Each further command / Codex's", ("cake", "each"), ("Codex", "each"), 1 / 15),
        ("The same / mini-swe-agent's", ("cake", "each"), ("mini-swe-agent", "each"), 1 / 2),
        ("20 commands / Codex's", ("cake", "whole"), ("Codex", "whole"), 1 / 3),
        ("Peak memory / Codex's", ("cake", "memory"), ("Codex", "memory"), 0.6),
        ("`cake --help` / importing click", "--help", "click", 2),
        ("`cake sessions list` / importing click", "sessions list", "click", 2),
        ("`cake diff` / importing click", "diff", "click", 2),
        ("Command 1,000 / command 10", "1000th", "10th", 2),
        *(
            (
                f"An edit and a command among 50,000 files / 100 ({mode}, by {edit})",
                ("50,000", mode, edit),
                ("100", mode, edit),
                2,
            )
            for mode in MODES
            for edit in (*EDITS, "the API")
        ),
    ):
        ratio = got[ours] / got[theirs]
        figures = f"{got[ours]:,.1f} | {got[theirs]:,.1f} | {ratio:.3f} | {target:.3g}"
        print(f"| {title} | {figures} | {'met' if ratio <= target else 'missed'} |")
    print(
        f"\nEach further command among 50,000 files: {got['large']:.1f} ms with an instant model."
        f" With one that takes {THINKING_SECS} s it adds {got['large, thinking']:.1f} ms,"
        f" against {got['small, thinking']:.1f} ms among 50 files."
        f"\nTwo bare httpx requests and an unconfined bash take {got['floor']:.1f} ms."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peers", type=Path)
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    if "BENCH_ISOLATED" not in os.environ:
        # Everything runs where there is only loopback, so that no peer calls home.
        isolate = ["unshare", "--map-current-user", "--net", "--keep-caps", "sh", "-c"]
        script = 'PATH=$PATH:/sbin ip link set lo up && exec setpriv --ambient-caps=-all "$@"'
        argv = [*isolate, script, "sh", sys.executable, *sys.argv]
        os.execvpe("unshare", argv, os.environ | {"BENCH_ISOLATED": "1"})
    # Codex refuses a home under /tmp.
    with tempfile.TemporaryDirectory(dir=Path.home(), prefix="cake-bench-") as scratch:
        bench = Bench(Path(scratch), arguments.peers.resolve())
        report(measure(bench, arguments.runs), bench.agents)


if __name__ == "__main__":
    main()
