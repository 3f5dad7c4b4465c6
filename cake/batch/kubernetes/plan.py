"""What the pods are told: the tasks, and the user's settings without any key."""

import gzip
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from pydantic import BaseModel

from cake import __version__
from cake.agent.context.prompt import users_instructions
from cake.batch.run import shared_settings
from cake.batch.tasks import BatchTask
from cake.config.options import Options
from cake.config.paths import config_dir
from cake.config.settings import ModelSettings
from cake.core.sandbox.network.addresses import LOCALHOST
from cake.core.secrets.keys import key_values
from cake.errors import SetupError
from cake.providers.choose import agent_candidates, find_model
from cake.providers.presets import VARIABLE_NAME, VENDORS, first_set, is_embedded
from cake.providers.prices import require_price
from cake.text import read_typed, some

FROM_SECRET = "from_secret"
"""`{FROM_SECRET: NAME}` stands in the settings for the Secret's entry NAME."""
RUBRIC, SYSTEM_PROMPT = "rubric.md", "system.md"

# `kubectl apply` copies an object into an annotation of 256 KiB, with up to 6 bytes for a letter.
_READABLE_BYTES = 40_000
_PART_BYTES = 180_000
_MAX_PARTS = 100
_MAX_TASKS = 100_000
_PLAIN_HEADERS = re.compile(r"(?i)http[-_]referer|x[-_]title|user-agent|anthropic-(beta|version)")
_PATH_SETTINGS: dict[str, Any] = {
    "directories": True,
    "system_prompt": True,
    "sandbox": {"read_only", "writable", "sockets"},
    "skills": {"path"},
    "tools": {"bash": {"judge": {"rubric_file"}}},
}


class PodPlan(BaseModel):
    cake: str
    """The version, since another one might pass over a setting."""
    settings: dict[str, Any]
    variables: dict[str, Any]
    files: dict[str, str]
    """For the folder of the settings."""
    options: dict[str, Any]
    tasks: list[BatchTask]

    def parts(self) -> dict[str, bytes]:
        """Files that each fit a ConfigMap. A small plan stays readable."""
        text = json.dumps(self.model_dump(exclude_none=True), indent=1).encode()
        if len(text) <= _READABLE_BYTES:
            return {"plan.json": text}
        packed = gzip.compress(text, mtime=0)
        starts = range(0, len(packed), _PART_BYTES)
        if len(starts) > _MAX_PARTS or len(self.tasks) > _MAX_TASKS:
            raise SetupError(
                f"one Job takes {_MAX_TASKS:,} tasks and {_MAX_PARTS * _PART_BYTES // 10**6} MB"
                " of compressed text; split the file"
            )
        return {f"plan.gz.{n:03}": packed[at : at + _PART_BYTES] for n, at in enumerate(starts)}

    @classmethod
    def read(cls, folder: Path) -> "PodPlan":
        parts = b"".join(file.read_bytes() for file in sorted(folder.glob("plan.*")))
        fields = json.loads(parts if (folder / "plan.json").exists() else gzip.decompress(parts))
        if fields["cake"] != __version__:
            raise SetupError(
                f"the image has cake {__version__}, and you run {fields['cake']}; build it again"
            )
        return cls.model_validate(fields)


def _may_hold_key(url: str) -> bool:
    return "@" in url or bool(parse_qs(url.partition("?")[2], True).keys() - {"api-version"})


class Planner:
    """Finds what would keep a task from running in a pod, and then makes the plan."""

    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        self._options, self._say = options, say
        own = replace(options, max_cost=None)  # The flag is for the whole batch.
        self.settings = shared_settings(own, say)
        if options.add_dir or options.toolbox:
            raise SetupError("a pod cannot see the folders of --add-dir or --toolbox; drop them")
        if self.settings.sandbox.backend == "docker":
            raise SetupError(
                "a pod has no Docker engine; pass --sandbox-backend landlock or native"
            )
        if not self.settings.kubernetes.image:
            raise SetupError(
                "name the pods' image with --pod-image, or as image in [kubernetes];"
                " sandbox/batch.Dockerfile in cake's repository builds one"
            )
        self._models: dict[str, dict[str, Any]] = {}
        self._variables: dict[str, Any] = {}
        self._wanted: list[str] = []
        """The entries that the Secret must have."""
        variables = self.settings.key_variables
        variables += [key for vendor in VENDORS.values() for key in vendor.key_variables]
        self._keys = key_values(*variables, *(each.env for each in self.settings.credentials))

    async def check_models(self) -> None:
        """Those that every task needs, so that a fault in one is not blamed on each line."""
        settings, judge = self.settings, self.settings.judge
        names = [self._options.model, settings.agent.subagent_model]
        names += [judge.model, judge.fast_model] if judge.enabled else []
        names += [settings.compact.model] if settings.compact.enabled else []
        for name in filter(None, names):
            await self._add_model(name)

    async def __call__(self, task: BatchTask) -> None:
        if not task.is_url or task.repo.startswith("file:"):
            raise SetupError("a pod cannot reach this machine's folders; give repo as a URL")
        if task.repo != task.source and not self.settings.kubernetes.secret:
            raise SetupError(
                "the login in repo does not go to the cluster; put it in a Secret as"
                " GIT_CREDENTIALS, and name that with --secret"
            )
        self._refuse_keys("it", task.source, task.task, task.until or "")
        await self._add_model(task.model or self.settings.default_model)

    def plan(self, tasks: Sequence[BatchTask]) -> PodPlan:
        secret, wanted = self.settings.kubernetes.secret, some(dict.fromkeys(self._wanted))
        if wanted and not secret:
            raise SetupError(
                f"the pods need {wanted} from a Secret; make one with"
                " `kubectl create secret generic NAME --from-env-file FILE`, and pass --secret NAME"
            )
        if wanted:
            self._say(f"cake: the pods take {wanted} from the Secret {secret}")
        if any(task.repo != task.source for task in tasks):
            self._say("warning: logins in repo URLs stay here; the pods use GIT_CREDENTIALS")
        if left := some(self._left_here()):
            self._say(f"warning: the pods run without what is on this machine only: {left}")
        options = replace(
            self._options,
            profile=None,
            overrides=(),
            system_prompt=None,
            sandbox=self.settings.access,
        )
        plan = PodPlan(
            cake=__version__,
            settings=self._carried_settings(),
            variables=self._variables,
            files=self._files(),
            options={
                name: value
                for name, value in asdict(options).items()
                if value != getattr(Options, name)
            },
            tasks=[task.model_copy(update={"repo": task.source}) for task in tasks],
        )
        shown = plan.model_dump_json(exclude={"tasks"}), self.settings.kubernetes.model_dump_json()
        self._refuse_keys("a setting or an instruction", *shown)
        return plan

    def _refuse_keys(self, what: str, *texts: str) -> None:
        if any(key in text for key in self._keys for text in texts):
            raise SetupError(
                f"{what} holds one of your keys, which a manifest would show; remove it"
            )

    async def _add_model(self, name: str | None) -> None:
        names = [model.name for model in self.settings.models]
        if name not in names and (name or not agent_candidates(self.settings)):
            self._add_vendor(name)
            return
        wanted = self.settings.with_default_model(name)
        model = await find_model(wanted, self._say)
        if is_embedded(model):
            raise SetupError(f"model {model.name!r} is embedded; a pod needs one that has a server")
        if model.name not in self._models:
            if self._options.max_cost or self.settings.limits.max_cost:
                require_price(model)
            self._models[model.name] = self._without_keys(model)

    def _add_vendor(self, name: str | None) -> None:
        """As on a first run, the pod goes by the key that it finds."""
        if name and name not in VENDORS:
            raise SetupError(f"a pod cannot find model {name!r}; give it a [[models]] entry")
        vendors = [VENDORS[name]] if name else VENDORS.values()
        keys = [key for vendor in vendors for key in vendor.key_variables]
        usual = keys[0] if name else f"a provider's key (such as {keys[0]})"
        self._wanted.append(first_set(keys) or usual)
        # Without its address, a gateway's key would go to the vendor.
        for variable in filter(None, (first_set(vendor.url_variables) for vendor in vendors)):
            self._variables[variable] = url = os.environ[variable].strip()
            self._warn_if_local(variable, url)
            if _may_hold_key(url):
                self._variables[variable] = {FROM_SECRET: variable}
                self._wanted.append(variable)

    def _warn_if_local(self, what: str, url: str) -> None:
        if (host := urlsplit(url).hostname) in LOCALHOST:
            self._say(f"warning: {what} is at {host}, which is the pod itself")

    def _without_keys(self, model: ModelSettings) -> dict[str, Any]:
        def entry(part: str) -> str:
            self._wanted.append(re.sub(r"\W", "_", f"MODEL_{model.name}_{part}").upper())
            return self._wanted[-1]

        fields = model.model_dump(mode="json", exclude_defaults=True)
        variable = model.api_key_env
        # A command would not be there, and what is no variable's name may be a pasted key.
        if fields.pop("api_key_command", None) or not VARIABLE_NAME.fullmatch(variable or "_"):
            fields["api_key_env"] = entry("API_KEY")
        elif variable:
            self._wanted.append(variable)
        if _may_hold_key(model.base_url):
            fields["base_url"] = {FROM_SECRET: entry("URL")}
        self._warn_if_local(f"model {model.name!r}", model.base_url)
        for header in model.provider_headers:
            if not _PLAIN_HEADERS.fullmatch(header):
                fields["provider_headers"][header] = {FROM_SECRET: entry(header)}
        return fields

    def _carried_settings(self) -> dict[str, Any]:
        left_out = _PATH_SETTINGS | {"access": True, "kubernetes": True, "models": True}
        table = self.settings.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
        limits = table.get("limits", {})
        limits |= {name: "unlimited" for name, value in limits.items() if value is None}
        return table | {"models": [self._models[name] for name in sorted(self._models)]}

    def _files(self) -> dict[str, str]:
        users = config_dir() / SYSTEM_PROMPT
        prompt = self._options.system_prompt or self.settings.system_prompt
        paths = {
            SYSTEM_PROMPT: prompt or (users if users.is_file() else None),
            RUBRIC: self.settings.judge.rubric_file,
        }
        files = {name: read_typed(path) for name, path in paths.items() if path}
        if instructions := users_instructions():
            files["AGENTS.md"] = "\n\n".join(text for _, text in instructions)
        return files

    def _left_here(self) -> Iterator[str]:
        settings, sandbox = self.settings, self.settings.sandbox
        own = [config_dir() / name for name in ("hooks.json", "mcp.json", "tools")]
        own += [Path.home() / folder / "skills" for folder in (".agents", ".claude")]
        grants = (*settings.directories, *sandbox.read_only, *sandbox.writable, *sandbox.sockets)
        paths = (*own, *grants, *settings.skills.path.split(os.pathsep))
        return (str(path) for path in paths if os.path.exists(str(path)))
