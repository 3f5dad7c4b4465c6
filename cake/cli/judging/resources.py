"""What the commands that ask the judge and run nothing have in common."""

import uuid
from collections.abc import Callable
from functools import cached_property

from cake.agent.resources import Operator, SessionResources
from cake.cli.terminal import say
from cake.config.options import Options
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.sandbox.interface import Command, Finished
from cake.errors import SetupError
from cake.providers.choose import choose_model
from cake.providers.connect import open_provider
from cake.providers.conversation import Provider
from cake.tools.outputs import OutputStore


class Chambers(SessionResources):
    """A workshop in which only the digest needs a sandbox."""

    def __init__(
        self, project: Project, options: Options, confirm: Callable[[str], bool] | None
    ) -> None:
        super().__init__(project, options, Operator(say, confirm), str(uuid.uuid4()))
        self._no_walls: SetupError | None = None
        # A writable sandbox would take back what others do to git's control files meanwhile.
        if self.settings.access == "workspace-write":
            self.settings = self.settings.model_copy(update={"access": "read-only"})

    @cached_property
    def outputs(self) -> OutputStore:
        """One folder for all, since a guard that is called for every command stores nothing."""
        return OutputStore("judge")

    async def provider(self, name: str | None = None) -> Provider:
        name = name or self.settings.default_model
        # Bare settings, so that no other embedded model is started.
        bare = Settings.model_construct(default_model=name, models=self.settings.models)
        model = await choose_model(bare, say)
        key = name or model.name
        if key not in self._providers:
            self._providers[key] = open_provider(model)
        return self._providers[key]

    async def raise_walls(self, fork_of: str | None = None) -> None:
        try:
            if self.settings.judge.enabled:
                await super().raise_walls(fork_of)
        except SetupError as error:
            self._no_walls = error
            say(f"warning: git did not run, so the judge assumes unsaved work: {error}")

    async def run_sandboxed(self, command: Command) -> Finished:
        if self._no_walls:
            raise self._no_walls
        return await super().run_sandboxed(command)
