"""The models that one run talks to, each connected once."""

from collections.abc import Callable

from cake.agent.cost import JudgeProvider, Ledger
from cake.config.load import with_flags
from cake.config.options import Options
from cake.config.settings import ModelSettings, Settings
from cake.core.judge.client import JudgeClient
from cake.core.judge.screen import JudgeScreen
from cake.core.trust.config import TrustedConfig
from cake.errors import SetupError
from cake.extensions.key_command import KeyCommands
from cake.providers import embedded
from cake.providers.choose import choose_model, find_model
from cake.providers.connect import open_provider
from cake.providers.conversation import Provider
from cake.providers.presets import is_embedded, small_partner
from cake.providers.prices import require_price

EMBEDDED_TIMEOUT_SECS = 600
"""Two slow cores take minutes to read the rubric and its examples before the first verdict."""


class ProviderCache:
    def __init__(
        self,
        settings: Settings,
        trusted: TrustedConfig,
        say: Callable[[str], None],
        download: bool = True,
    ) -> None:
        self.windows: dict[str, int] = {}
        """Context windows by model name, once a provider has told them."""
        self.warned_of: set[str] = set()
        """The models whose small window the user has heard of."""
        self.settings = settings
        self.ledger = Ledger()
        self._say = say
        self._keys = KeyCommands(trusted)
        self._download = download
        self._providers: dict[str | None, Provider] = {}

    async def get(self, name: str | None = None) -> Provider:
        """The model called `name`, else the agent's."""
        name = name or self.settings.default_model
        if name not in self._providers:
            wanted = self.settings.with_default_model(name)
            if self._download:
                model = await choose_model(wanted, self._say)
            elif is_embedded(model := await find_model(wanted, self._say)):
                await embedded.start(model, self._say, download=False)
            if self.settings.limits.max_cost is not None:
                require_price(model)
            self._providers[name] = await self._open(model)
            if name is None:  # So that `/model` can come back to one that no entry describes.
                self._providers.setdefault(model.name, self._providers[name])
        return self._providers[name]

    async def _open(self, model: ModelSettings) -> Provider:
        return open_provider(model, await self._keys.key_for(model))

    async def for_agent(self, options: Options, name: str | None = None) -> Provider:
        """Like `get`, with this run's token and reasoning flags, which the judge ignores."""
        plain = await self.get(name)
        model = with_flags(plain.model, options)
        if model == plain.model:
            return plain
        if (key := f"{model.name} with flags") not in self._providers:
            self._providers[key] = await self._open(model)
        return self._providers[key]

    async def for_judge(
        self, trusted: TrustedConfig, name: str | None = None, *, sandboxed: bool = True
    ) -> JudgeClient:
        """The model called `name`, else the judge's own, under the user's rubric.

        A screen goes in front only where cake's sandbox would hold what it misses.
        """
        rules = trusted.settings.judge
        main = await self.get(name or rules.model)
        if is_embedded(main.model) and "timeout_secs" not in rules.model_fields_set:
            rules = rules.model_copy(update={"timeout_secs": EMBEDDED_TIMEOUT_SECS})
        rubric = trusted.read(rules.rubric_file) if rules.rubric_file else ""
        screen = None
        if rubric.strip():
            # They may forbid any command, on facts that a screen is not shown.
            if rules.fast_model:
                self._say("fast_model is not used: the main judge applies your rubric_file")
        elif sandboxed and trusted.settings.access != "danger-full-access":
            quick = await (self.get(rules.fast_model) if rules.fast_model else self._partner(main))
            if quick:
                screen = JudgeScreen(
                    JudgeProvider(quick, self.ledger), rules.timeout_secs / 3, self._say
                )
        return JudgeClient(rules, JudgeProvider(main, self.ledger), rubric, screen)

    async def _partner(self, main: Provider) -> Provider | None:
        """The screen for a model that cake found, and that no [[models]] entry describes."""
        if any(entry.name == main.model.name for entry in self.settings.models):
            return None
        if is_embedded(main.model):
            return main
        if (small := small_partner(main.model)) is None:
            return None
        if self.settings.limits.max_cost is not None:
            try:
                require_price(small)
            except SetupError:
                return None
        if (key := f"{main.model.name} as screen") not in self._providers:
            self._providers[key] = await self._open(small)
        return self._providers[key]

    @property
    def names(self) -> list[str]:
        """The entries, and the agent's first model if cake found it."""
        first = self._providers.get(self.settings.default_model)
        models = [*self.settings.models, *([first.model] if first else [])]
        return list(dict.fromkeys(model.name for model in models))

    def window(self, provider: Provider) -> int | None:
        return self.windows.get(provider.model.name, provider.model.context_window)

    async def aclose(self) -> None:
        for provider in set(self._providers.values()):
            await provider.aclose()
        await self._keys.aclose()
