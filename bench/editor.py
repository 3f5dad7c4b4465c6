"""What `cake acp` costs: python bench/editor.py [RUNS]

It prints medians. The client is plain JSON over pipes, so that it adds next to nothing.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import contenders
import psutil
from instant_model import InstantModel


def measure(home, project, model, note):
    started = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([contenders.CAKE, "acp"], env=contenders.environment(home), **pipes) as cake:

        def ask(method, **params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            print(json.dumps(message), file=cake.stdin, flush=True)
            return next(reply for reply in map(json.loads, cake.stdout) if "id" in reply)["result"]

        def timed(name, count, method, **params):
            start, cpu = time.perf_counter(), sum(cake.cpu_times()[:2])
            result = ask(method, **params)
            note(
                name,
                (time.perf_counter() - start) / count,
                (sum(cake.cpu_times()[:2]) - cpu) / count,
            )
            return result

        place = {"cwd": str(project), "mcpServers": []}
        ask("initialize", protocolVersion=1)
        ask("session/new", **place)
        note("start to first session", time.perf_counter() - started, sum(cake.cpu_times()[:2]))
        for commands in (20, 200):
            session = {
                "sessionId": timed("another session", 1, "session/new", **place)["sessionId"]
            }
            model.expect(0)
            prompt = [{"type": "text", "text": "Run the commands."}]
            ask("session/prompt", **session, prompt=prompt)
            model.expect(commands)
            timed(
                f"each of {commands} commands", commands, "session/prompt", **session, prompt=prompt
            )
            assert model.verdicts == commands and b"ran-1001" in model.last_body
            ask("session/close", **session)
            timed(f"loading {commands} commands", 1, "session/load", **session, **place)


def main(runs=5):
    model, figures = InstantModel(), defaultdict(list)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        home = Path(scratch)
        subprocess.run(["git", "init", "-q", project := home / "project"], check=True)
        contenders.cake(home, model.origin)
        for _ in range(runs):
            measure(home, project, model, lambda name, *times: figures[name].append(times))
    for name, times in figures.items():
        wall, cpu = (statistics.median(each) * 1000 for each in zip(*times, strict=True))
        print(f"{name}: {wall:.1f} ms, with {cpu:.1f} ms of CPU in cake's process")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
