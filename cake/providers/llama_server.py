"""The embedded server's process. It reads one JSON line, and lives until its stdin closes.

It writes JSON lines: any number of {"say": …}, then {"url": …} or {"error": …}.
"""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

SLOTS = 4
"""The agent, the screen and the main judge each keep a cached prefix, in one shared window."""


def main() -> None:
    order = json.loads(sys.stdin.readline())
    replies = open(os.dup(1), "w", buffering=1)  # noqa: SIM115
    os.dup2(2, 1)  # llama.cpp prints to both.

    def tell(**message: str) -> None:
        print(json.dumps(message), file=replies)

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    watcher = threading.Thread(target=end_with_parent)
    watcher.start()
    try:
        path = order["file"] if order["repo"] is None else _fetch(order, tell)
        server = _serve(path, order["key"], order["context_window"])
    except Exception as error:
        tell(error=str(error) or type(error).__name__)
        os._exit(1)
    tell(url=server.listening_address)
    watcher.join()


def _fetch(order: dict[str, Any], tell: Any) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from tqdm import tqdm  # type: ignore[import-untyped]

    repo, file = order["repo"], order["file"]
    if isinstance(cached := try_to_load_from_cache(repo, file), str):
        return cached
    if not order["download"]:
        raise RuntimeError("it is not downloaded yet; the first task fetches it")

    class DownloadBar(tqdm):  # type: ignore[misc]
        told = -1

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"disable": False, "file": sys.stderr})

        def display(self, *_: Any, **__: Any) -> bool:
            if self.total and (step := int(20 * self.n / self.total)) > DownloadBar.told:
                DownloadBar.told = step
                tell(say=f"downloaded {self.n / 1e6:,.0f} of {self.total / 1e6:,.0f} MB")
            return True

    tell(say=f"fetching {file} from Hugging Face ({repo}), once; Ctrl-C stops it")
    try:
        return hf_hub_download(repo, file, tqdm_class=DownloadBar)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise RuntimeError(f"the download failed ({reason})") from error


def thread_count() -> int:
    """llama.cpp's threads spin while they wait, so two on one core are far slower than one."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    return cores


def _serve(path: str, key: str, context_window: int) -> Any:
    import xllamacpp

    with Path(path).open("rb") as file:
        if file.read(4) != b"GGUF":
            raise RuntimeError("it is not a GGUF file")
    params = xllamacpp.CommonParams()
    params.model.path = path
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [key]
    params.ui = False
    params.endpoint_slots = False
    params.n_ctx = context_window
    params.n_parallel = SLOTS
    params.kv_unified = True
    params.cache_ram_mib = 1024
    # Otherwise each verdict moves the agent's prefix to that cache, which a long one overflows.
    params.cache_idle_slots = False
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = thread_count()
    params.warmup = False
    params.verbosity = 1
    return xllamacpp.Server(params)


if __name__ == "__main__":
    main()
