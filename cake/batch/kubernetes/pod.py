"""`cake-pod`: does the one task of a Job's pod.

It exits 0 once the task has had a fair try, passed or not. After 3 the Job ends, since no other
task would fare better, and after anything else the cluster tries again.
"""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from cake.batch.kubernetes.archive import ARCHIVE, pack
from cake.batch.kubernetes.manifests import PLAN_FOLDER, RESULTS_FOLDER, SECRET_PREFIX, WORK_FOLDER
from cake.batch.kubernetes.plan import FROM_SECRET, RUBRIC, PodPlan
from cake.batch.run import LocalCheck
from cake.batch.work import do_task
from cake.config.options import Options
from cake.config.paths import config_dir
from cake.core.secrets.keys import redact
from cake.errors import SetupError, explained
from cake.providers.throttle import Throttle
from cake.store.files import write_private
from cake.store.log import as_cake_error
from cake.text import visible

_SHORTEST_SECRET = 8
_LOGIN_FILES = {
    "GIT_CREDENTIALS": ".git-credentials",
    "SSH_PRIVATE_KEY": ".ssh/key",
    "SSH_KNOWN_HOSTS": ".ssh/known_hosts",
}
# ssh finds the home in /etc/passwd, so it is told the paths.
_GIT_CONFIG = """\
[user]
name = cake
email = cake@localhost
[credential]
helper = store
[core]
sshCommand = ssh -i $HOME/.ssh/key -o UserKnownHostsFile=$HOME/.ssh/known_hosts
"""


class TaskPod:
    def __init__(self, root: Path = Path("/")) -> None:
        self._plan, self._results, self._work = (
            root / folder.lstrip("/") for folder in (PLAN_FOLDER, RESULTS_FOLDER, WORK_FOLDER)
        )
        names = [name for name in os.environ if name.startswith(SECRET_PREFIX)]
        self._secret = {name.removeprefix(SECRET_PREFIX): os.environ.pop(name) for name in names}
        values = [value.strip() for value in self._secret.values()]
        values += re.findall(r"([^\s:/@]+)@", self._secret.get("GIT_CREDENTIALS", ""))
        self._hidden = [value for value in values if len(value) >= _SHORTEST_SECRET]

    async def run(self) -> int:
        try:
            return await self._do_task()
        except Exception as error:
            known = as_cake_error(error)
            self._say(str(known))
            return known.exit_code

    async def _do_task(self) -> int:
        plan = PodPlan.read(self._plan)
        task = plan.tasks[int(os.environ["CAKE_INDEX"])]
        if not os.access(self._results, os.W_OK):
            raise SetupError(f"user {os.getuid()} may not write to the claim; use another volume")
        self._make_home(plan)
        options, out = Options(**plan.options), self._work / "out"
        try:
            check = LocalCheck(out, replace(options, max_cost=None), self._say)
            await check.check_models()
            await check(task)
        except SetupError as error:
            raise SetupError(f"{error}\nA pod's variables are the entries of its Secret.") from None
        if options.max_cost:
            share = options.max_cost / len(plan.tasks)
            options = replace(options, max_cost=min(share, check.settings.limits.max_cost or share))
        throttle = Throttle()
        result = await do_task(task, out, options, throttle, self._work / "clones")
        if throttle.stopped:
            raise SetupError(throttle.stopped)
        with explained("write to the claim", SetupError):
            write_private(self._results / ARCHIVE, pack(out / task.id, self._hidden))
        self._say(f"{task.id} {result.status}" + (f": {result.error}" if result.error else ""))
        return int(result.status == "error")

    def _make_home(self, plan: PodPlan) -> None:
        """The sandbox keeps commands from these files, and from the variables of this process."""
        home = self._work / "home"
        os.environ.update(self._filled(plan.variables))
        os.environ.update({k: v for k, v in self._secret.items() if k not in _LOGIN_FILES})
        os.environ["HOME"] = str(home)
        settings = self._filled(plan.settings)
        if RUBRIC in plan.files:
            judge = settings.setdefault("tools", {}).setdefault("bash", {}).setdefault("judge", {})
            judge["rubric_file"] = str(config_dir() / RUBRIC)
        files = {config_dir() / name: text for name, text in plan.files.items()}
        files[config_dir() / "settings.toml"] = tomli_w.dumps(settings)
        files[home / ".gitconfig"] = _GIT_CONFIG
        for name in _LOGIN_FILES.keys() & self._secret.keys():
            files[home / _LOGIN_FILES[name]] = "\n".join([*self._secret[name].splitlines(), ""])
        for path, text in files.items():
            write_private(path, text.encode())

    def _filled(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._filled, value))
        if not isinstance(value, dict):
            return value
        if value.keys() != {FROM_SECRET}:
            return {key: self._filled(each) for key, each in value.items()}
        if value[FROM_SECRET] not in self._secret:
            raise SetupError(f"the Secret has no entry {value[FROM_SECRET]}; add it")
        return self._secret[value[FROM_SECRET]].strip()

    def _say(self, text: str) -> None:
        print(visible(redact(text, self._hidden)), file=sys.stderr, flush=True)
