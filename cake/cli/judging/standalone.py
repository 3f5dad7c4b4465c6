"""The judge without a session, for the commands that ask it and run nothing."""

import uuid
from contextlib import AsyncExitStack, aclosing

from cake.agent.models import ProviderCache
from cake.agent.resources import Operator
from cake.agent.sandbox import TrackedSandbox
from cake.agent.start import ask_trust
from cake.config.options import Options
from cake.config.project import Project
from cake.config.settings import Limits
from cake.core.judge.digest import Digest
from cake.core.judge.judge import Judge
from cake.core.sandbox.interface import Command, Finished
from cake.core.trust.config import TrustedConfig
from cake.errors import SandboxError, SetupError
from cake.tools.outputs import OutputStore


def judge_providers(
    trusted: TrustedConfig, operator: Operator, download: bool = True
) -> ProviderCache:
    # A task's cost limit does not apply, so the judge needs no price.
    settings = trusted.settings.model_copy(update={"limits": Limits()})
    return ProviderCache(settings, trusted, operator.say, download)


async def open_judge(
    project: Project,
    options: Options,
    operator: Operator,
    stack: AsyncExitStack,
    *,
    foreign: bool = False,
) -> Judge:
    """Closing `stack` closes it. `--model` names its model.

    A `foreign` one rules for another agent: with no screen, since cake's sandbox holds none of its
    commands, and with no download, which nobody would see and the hook's timeout would break off.
    """
    trusted = ask_trust(project, options, operator)
    rules = trusted.settings.judge
    client, digest = None, Digest(_no_sandbox, staged=trusted.settings.sandbox.mode != "bind")
    if rules.enabled:
        providers = judge_providers(trusted, operator, download=not foreign)
        stack.push_async_callback(providers.aclose)
        client = await providers.for_judge(trusted, options.model, sandboxed=not foreign)
        try:
            sandbox = await _read_only_sandbox(project, trusted, operator, build=not foreign)
        except SetupError as error:
            operator.warn(f"git did not run, so the judge assumes unsaved work: {error}")
        else:
            stack.push_async_callback(sandbox.lower)
            digest = sandbox.digest
    return await stack.enter_async_context(aclosing(Judge(rules, client, project.cwd, digest)))


async def _read_only_sandbox(
    project: Project, trusted: TrustedConfig, operator: Operator, *, build: bool
) -> TrackedSandbox:
    settings = trusted.settings
    # A writable sandbox would take back what others do to git's control files meanwhile.
    if settings.access == "workspace-write":
        settings = settings.model_copy(update={"access": "read-only"})
    wanted = settings.sandbox
    in_docker = wanted.backend == "docker" or wanted.memory or wanted.cpus
    if in_docker and wanted.image is None and not build:
        from cake.core.sandbox.backends.docker.image import DEFAULT_IMAGE

        # A named image is never built or pulled.
        named = wanted.model_copy(update={"image": DEFAULT_IMAGE})
        settings = settings.model_copy(update={"sandbox": named})
    # One folder for all, since a guard that is called for every command stores nothing.
    outputs = OutputStore("judge")
    sandbox = TrackedSandbox(
        project,
        settings,
        str(uuid.uuid4()),
        outputs,
        trusted.protected,
        operator.say,
        operator.warn,
        operator.confirm,
    )
    return await sandbox.open()


async def _no_sandbox(command: Command) -> Finished:
    raise SandboxError("there is no sandbox to run git in")
