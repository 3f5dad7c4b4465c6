from pathlib import Path

from markdown_it import MarkdownIt

from cake.agent import events
from cake.editor.feed import EditorFeed
from cake.editor.thread import EditorThread, escaped, fenced


class Listener:
    def __init__(self):
        self.chunks = []

    async def session_update(self, _, update):
        self.chunks.append((update.session_update, update.content.text))


async def test_thinking_and_text_are_shown_once_whether_streamed_or_not():
    thread = EditorThread(editor := Listener(), "session")
    feed = EditorFeed(thread, Path("/"))
    streamed = [events.Streamed("thinking", "Hm"), *(events.Streamed("text", t) for t in "Yes")]
    whole = [events.Reasoned("r", [{"text": "Hm"}]), events.Said("assistant", "Yes")]
    for event in [*streamed, *whole, events.TurnUsage("session", "task", 1, {}), *whole]:
        feed.hear(event)
    thread.start()
    await thread.flush()
    assert editor.chunks == [("agent_thought_chunk", "Hm"), ("agent_message_chunk", "Yes")] * 2


def test_names_and_output_stay_text_in_markdown():
    text = "__init__.py ![a](http://a.test) <img src=x> ``![b](c)` *d* ```"
    for markdown in (escaped(text), fenced(f"```\n{text}")):
        html = MarkdownIt().render(markdown)
        assert "__init__.py" in html and not any(t in html for t in ("<img", "<em", "<strong"))


async def test_a_call_id_that_a_model_uses_again_is_a_new_call():
    thread = EditorThread(None, "session")
    thread.send = (sent := []).append
    call = [events.Called("a", "a", "Read", "{}"), events.Returned("a", "text")]
    EditorFeed(thread, Path("/")).replay(call * 2)
    first, its_end, second, second_end = (update.tool_call_id for update in sent)
    assert first == its_end != second == second_end
