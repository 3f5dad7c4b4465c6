import asyncio
from itertools import count

from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import DummyCompleter
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import create_pipe_input

from cake.agent.events import Question
from cake.agent.handle import Status
from cake.tui import app, questions
from cake.tui.composer import Composer
from cake.tui.view import LiveArea
from tests.support.agent import session_with
from tests.support.waiting import until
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


async def test_a_command_entered_once_the_task_has_ended_need_not_wait(screen, repo, model):
    async def status():
        found = await real_status()
        if next(calls) > 0:
            return found
        keyboard.send_text(f"/compact{ENTER}")
        await until(lambda: terminal._view.queued)
        return found._replace(busy=True)  # As it was when it was asked for.

    async with session_with() as session:
        with create_pipe_input() as keyboard, create_app_session(keyboard):
            terminal = app._Terminal(session, screen, await session.status(), False, None)
            calls, real_status, session.status = count(), session.status, status
            running, shown = asyncio.create_task(terminal.run()), screen.output.stdout.getvalue
            await until(lambda: "has to wait" in shown() or "too little" in shown())
            keyboard.send_text(f"/quit{ENTER}")
            await running
    assert "has to wait" not in shown()
