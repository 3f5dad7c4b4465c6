import asyncio

from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import DummyCompleter
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import create_pipe_input

from cake.agent.events import Question
from cake.agent.handle import Status
from cake.tui import questions
from cake.tui.composer import Composer
from cake.tui.view import LiveArea
from tests.tui.terminal import DOWN, ENTER


async def test_keys_that_waited_out_the_quiet_time_unread_do_not_answer(screen, monkeypatch):
    # As if cake had been too busy to read the keyboard for the whole of it.
    monkeypatch.setattr(questions, "QUIET_SECONDS", 0)
    walls = {"access": "read-only", "mode": "bind", "network": "none", "judge": True}
    status = Status("id", "/", "m", [], walls, True, 0, 0, None, {}, {}, {}, [])
    entered, started, armed = asyncio.Queue(), asyncio.Event(), asyncio.Event()
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        composer = Composer(screen, InMemoryHistory(), DummyCompleter(), entered.put_nowait)
        view = LiveArea(screen, composer, status)
        view.app.pre_run_callables.append(started.set)
        running = asyncio.create_task(screen.run(view.app))
        await started.wait()

        question = Question("q", "1", "block", "rm -r x", "No.", [])
        view.present(asking := questions.QuestionChooser(screen, question, composer, armed.set))
        keyboard.send_text(f"{DOWN}{DOWN}{ENTER}hello{ENTER}")
        assert await entered.get() == "hello"
        assert not asking.chosen.done()

        await armed.wait()
        keyboard.send_text(f"{DOWN}{DOWN}{ENTER}")
        assert await asking.answer() == ("once", "")
        view.app.exit()
        await running
