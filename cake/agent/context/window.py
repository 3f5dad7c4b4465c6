"""Keeps each request inside the model's context window."""

import json
from collections.abc import Sequence

from cake.agent.budget import TaskBudget
from cake.agent.context.compaction import compact
from cake.agent.context.conversation import estimate_tokens
from cake.agent.resources import SessionResources
from cake.agent.stream import Stream
from cake.errors import CakeError
from cake.providers.conversation import ContextOverflow, Provider, ToolSpec

_MAX_OVERFLOWS_IN_A_ROW = 3
_SMALLEST_RESULT_BYTES = 600
_FOOTER_BYTES = 4096


class ContextWindow:
    def __init__(
        self,
        resources: SessionResources,
        provider: Provider,
        system: str,
        tools: Sequence[ToolSpec],
        stream: Stream,
        budget: TaskBudget,
    ) -> None:
        self.system = system
        self.tools = tools
        self._resources = resources
        self._provider = provider
        self._stream = stream
        self._budget = budget
        self._overflows = 0
        specs = json.dumps([(tool.name, tool.description, tool.parameters) for tool in tools])
        self._fixed_tokens = estimate_tokens(system + specs)

    @property
    def size(self) -> int | None:
        return self._resources.windows.get(
            self._provider.model.name, self._provider.model.context_window
        )

    async def _learn_size(self) -> int | None:
        # Asked each time, since Ollama knows only once it has loaded the model.
        if size := await self._provider.context_window():
            self._resources.windows[self._provider.model.name] = size
        return self.size

    @property
    def _used(self) -> int:
        history = self._stream.history
        return (history.counted_tokens or self._fixed_tokens) + history.uncounted_tokens

    def _room(self, size: int) -> int:
        """What the system prompt, the tools and the instructions leave for the conversation."""
        history = self._stream.history
        fixed = self._fixed_tokens + estimate_tokens(history.context)
        # Estimates err high, which could leave long instructions no room at all.
        return size - min(fixed, history.least_counted or fixed)

    async def fit(self, output: str, calls: int) -> str:
        """One turn's results share about a quarter of the room; the rest is stored."""
        if len(output) * 4 <= _SMALLEST_RESULT_BYTES:
            return output
        limits = self._resources.settings.limits
        own = (limits.bash_output_max_bytes, limits.read_max_output_bytes)
        bounds = [] if None in own else [max(filter(None, own)) + _FOOTER_BYTES]
        if size := await self._learn_size():
            bounds.append(max(self._room(size) * 3 // 4 // calls, _SMALLEST_RESULT_BYTES))
        return self._resources.outputs.fit(output, min(bounds, default=None))

    async def make_room(self) -> None:
        self._overflows = 0
        settings = self._resources.settings.compact
        # A first request has nothing to compact, so it does not wait to learn the size.
        if not settings.enabled or len(self._stream.history.items) <= 2:
            return
        if size := await self._learn_size():
            reserved = min(self._provider.model.max_output_tokens or 0, size // 2)
            # Under long instructions, a share of the whole window could be passed in every turn.
            spare = (1 - settings.trigger_ratio) * min(size, 2 * self._room(size))
            if self._used > size - max(spare, reserved):
                await self.compact(size)

    async def recover(self, overflow: ContextOverflow) -> None:
        self._overflows += 1
        before = self._used
        if self._resources.settings.compact.enabled and self._overflows <= _MAX_OVERFLOWS_IN_A_ROW:
            # The provider has just shown that the window is smaller than what was sent.
            await self.compact(min(await self._learn_size() or before, before))
        if self._used >= before:
            raise CakeError(
                f"the conversation does not fit the model's context window ({overflow});"
                " shorten the task, raise the server's window, or use another model"
            ) from overflow

    async def compact(self, size: int | None = None) -> None:
        size = size or min(await self._learn_size() or self._used, self._used * 2)
        name = self._resources.settings.compact.model
        writer = await self._resources.provider(name) if name else self._provider
        history, room, outputs = self._stream.history, self._room(size), self._resources.outputs
        writer_size = (await writer.context_window() if name else None) or size
        if compacted := await compact(history, writer, writer_size, room, self._budget, outputs):
            self._stream.emit(compacted)
