"""The container's first process: checks what the image and the engine made, then is the worker.

It runs on whichever Python 3 the image has, so the version check comes first.
"""

import json
import os
import resource
import sys
from importlib import import_module

# Some engines allow a billion descriptors, and programs that close each one never finish.
_MOST_DESCRIPTORS = 1 << 16


def main() -> None:
    if tuple(sys.version_info) < (3, 11):
        sys.exit("its python3 is " + sys.version.split()[0])
    if not os.access("/bin/bash", os.X_OK):
        sys.exit("it has no /bin/bash")
    sys.path.append(os.path.dirname(__file__))
    worker = import_module("worker.main")

    plan = json.loads(sys.argv[1])
    os.umask(plan["umask"])
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, _MOST_DESCRIPTORS), hard))
    for link, text in plan["links"].items():
        try:
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(text, link)
        except OSError:
            continue  # It is there already, or belongs on the read-only root.
    writable = [path for path in plan["read_only"] if not os.statvfs(path).f_flag & os.ST_RDONLY]
    readable = os.access(plan["workspace"], os.R_OK | os.X_OK)
    names = sorted(os.listdir(plan["workspace"]))[: plan["sample"]] if readable else None
    abi = worker.rules.running_abi() if hasattr(worker, "rules") else 0
    python = os.path.realpath(sys.executable)
    report = {"writable": writable[:1], "names": names, "abi": abi, "python": python}
    print(json.dumps(report), flush=True)
    worker.main()


if __name__ == "__main__":
    main()
