"""The models that one run talks to, each connected once."""

from collections.abc import Callable

from cake.agent.cost import JudgeProvider, Ledger
from cake.config.load import with_flags
from cake.config.options import Options
from cake.config.settings import Settings
from cake.core.judge.client import JudgeClient
from cake.core.trust.config import TrustedConfig
from cake.providers.choose import choose_model
from cake.providers.connect import open_provider
from cake.providers.conversation import Provider
from cake.providers.prices import require_price


class ProviderCache:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.windows: dict[str, int] = {}
        """Context windows by model name, once a provider has told them."""
        self.settings = settings
        self.ledger = Ledger()
        self._say = say
        self._providers: dict[str | None, Provider] = {}

    async def get(self, name: str | None = None) -> Provider:
        """The model called `name`, else the agent's."""
        name = name or self.settings.default_model
        if name not in self._providers:
            wanted = self.settings.model_copy(update={"default_model": name})
            model = await choose_model(wanted, self._say)
            if self.settings.limits.max_cost is not None:
                require_price(model)
            self._providers[name] = open_provider(model)
        return self._providers[name]

    async def for_agent(self, options: Options, name: str | None = None) -> Provider:
        """Like `get`, with this run's token and reasoning flags, which the judge ignores."""
        plain = await self.get(name)
        model = with_flags(plain.model, options)
        if model == plain.model:
            return plain
        if (key := f"{model.name} with flags") not in self._providers:
            self._providers[key] = open_provider(model)
        return self._providers[key]

    async def for_judge(self, trusted: TrustedConfig, name: str | None = None) -> JudgeClient:
        """The model called `name`, else the judge's own, under the user's rubric."""
        rules = trusted.settings.judge
        provider = JudgeProvider(await self.get(name or rules.model), self.ledger)
        rubric = trusted.read(rules.rubric_file) if rules.rubric_file else ""
        return JudgeClient(rules, provider, rubric)

    def window(self, provider: Provider) -> int | None:
        return self.windows.get(provider.model.name, provider.model.context_window)

    async def aclose(self) -> None:
        for provider in self._providers.values():
            await provider.aclose()
