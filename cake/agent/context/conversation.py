"""What the model sees, derived from events, so that a resumed session equals a live one."""

import time
from collections.abc import Callable
from typing import NamedTuple

from cake.agent import events
from cake.providers.conversation import Item, Message, Reasoning, ToolCall, ToolResult
from cake.providers.history import from_model
from cake.providers.images import images_in
from cake.store.images import Image

# Lower than any tokenizer gives for code or prose, so that estimates err towards compacting early.
BYTES_PER_TOKEN = 3
_TOKENS_PER_ITEM = 24
_LOST_RESULT = "Error: cake stopped during this call, which may or may not have run. Check first."


def item_text(item: Item) -> str:
    match item:
        case Message():
            return "\n".join([item.content, *(f"[Image: {each.caption}]" for each in item.images)])
        case Reasoning():
            return item.text
        case ToolCall():
            return f"{item.name} {item.arguments}"
        case ToolResult():
            return item.output


def estimate_tokens(text: str) -> int:
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN + _TOKENS_PER_ITEM


def _item_tokens(item: Item) -> int:
    return estimate_tokens(item_text(item)) + sum(image.tokens for image in images_in([item]))


class Mark(NamedTuple):
    """The conversation just before a prompt, or just before a call's result."""

    task_id: str
    call_id: str
    """Empty for a prompt."""
    time: int
    items: list[Item]
    """Shared with later marks, so only the first `length` belong to this one."""
    length: int
    unanswered: int
    tasks: int
    context: str
    summary: str
    seen: dict[str, str]


class Conversation:
    def __init__(
        self, find_images: Callable[[list[events.Json] | None], tuple[Image, ...]]
    ) -> None:
        self._find_images = find_images
        self.items: list[Item] = []
        self.context = ""
        """The latest instructions, skills and environment that the model was given."""
        self.tasks: list[str] = []
        self.summary = ""
        self.open_calls: list[str] = []
        self.counted_tokens = 0
        """The provider's count for the latest turn, or 0 when there is none to go by."""
        self.uncounted_tokens = 0
        """An estimate for the items that count leaves out."""
        self.least_counted = 0
        """The smallest prompt that the provider has counted under this context, or 0."""
        self.seen: dict[str, str] = {}
        """A digest of each file as the model last saw it. Marks share it, so it is replaced."""
        self.marks: list[Mark] = []

    def follow(self, event: events.Event, when: int | None = None) -> None:
        """`when` is the time of a stored event, in nanoseconds."""
        match event:
            case events.TaskStart():
                self._mark(event.task_id, "", when)
            case events.Rewound():
                self._rewind(event)
            case events.PromptContext():
                self.context, self.least_counted = event.content, 0
                self._add(Message("developer", event.content))
            case events.Said():
                images = self._find_images(event.images)
                if event.role == "user":
                    self.tasks.append(event.content)
                self._add(Message(event.role, event.content, event.opaque, images))
            case events.Reasoned():
                text = "".join(part["text"] for part in event.summary or ())
                self._add(Reasoning(text, event.opaque))
            case events.Called():
                self._add(ToolCall(event.call_id, event.name, event.arguments, event.opaque))
                self.open_calls.append(event.call_id)
            case events.Returned() if event.call_id in self.open_calls:
                images = self._find_images(event.images)
                if self.marks:
                    self._mark(self.marks[-1].task_id, event.call_id, when)
                if event.seen:
                    known = (self.seen | event.seen).items()
                    self.seen = {path: digest for path, digest in known if digest}
                self.open_calls.remove(event.call_id)
                self._add(ToolResult(event.call_id, event.output, event.is_error, images))
            case events.TurnUsage() if event.usage["input_tokens"]:
                self.counted_tokens, self.uncounted_tokens = event.usage["total_tokens"], 0
                prompt = event.usage["input_tokens"]
                self.least_counted = min(self.least_counted or prompt, prompt)
            case events.Compacted():
                self._compact(event)
            case events.ImagesDropped():
                self._drop_images(len(images_in(self.items)) - event.kept)

    def _mark(self, task_id: str, call_id: str, when: int | None) -> None:
        self.marks.append(
            Mark(
                task_id,
                call_id,
                when or time.time_ns(),
                self.items,
                len(self.items),
                len(self.open_calls),
                len(self.tasks),
                self.context,
                self.summary,
                self.seen,
            )
        )

    def _rewind(self, event: events.Rewound) -> None:
        index = [mark[:2] for mark in self.marks].index(event[:2])
        mark, self.marks = self.marks[index], self.marks[:index]
        items = mark.items[: mark.length]
        # Calls that had no result yet go, and their whole reply if it had no other call.
        calls = [at for at, item in enumerate(items) if isinstance(item, ToolCall)]
        for at in calls[::-1][: mark.unanswered]:
            del items[at]
        while mark.unanswered and items and from_model(items[-1]):
            items.pop()
        self.items, self.open_calls, self.tasks = items, [], self.tasks[: mark.tasks]
        self.context, self.summary, self.seen = mark.context, mark.summary, mark.seen
        self.least_counted = 0
        self._recount()

    def _add(self, item: Item) -> None:
        # Providers reject a call without a result, which a crash or a damaged line can leave.
        if self.open_calls and not isinstance(item, ToolResult):
            new_prompt = isinstance(item, Message) and item.role != "assistant"
            if new_prompt or isinstance(self.items[-1], ToolResult):
                self.items += [ToolResult(lost, _LOST_RESULT, True) for lost in self.open_calls]
                self.open_calls.clear()
        self.items.append(item)
        self.uncounted_tokens += _item_tokens(item)

    def _compact(self, event: events.Compacted) -> None:
        kept = self.items[-event.kept :] if event.kept else []
        calls = {item.call_id for item in kept if isinstance(item, ToolCall)}
        self.open_calls = [call_id for call_id in self.open_calls if call_id in calls]
        self.summary = event.summary
        self.items = [Message("developer", self.context)] if self.context else []
        self.items.append(Message("user", event.summary))
        # Reasoning is signed against the turns before it, which have just changed.
        self.items += [
            item
            for item in kept
            if not isinstance(item, Reasoning)
            and not (isinstance(item, ToolResult) and item.call_id not in calls)
        ]
        self._recount()

    def _drop_images(self, count: int) -> None:
        self.items = list(self.items)  # Marks share the list, and a rewind brings the images back.
        for at, item in enumerate(self.items):
            if count > 0 and isinstance(item, Message | ToolResult) and item.images:
                images = list(item.images)
                for index, image in enumerate(images):
                    if count > 0 and image.content:
                        count -= 1
                        self.uncounted_tokens -= image.tokens
                        images[index] = image._replace(content=None)
                self.items[at] = item._replace(images=tuple(images))

    def _recount(self) -> None:
        self.counted_tokens = 0
        self.uncounted_tokens = sum(map(_item_tokens, self.items))
