"""An error advises only a way to go on that reaches its own session."""

import pytest

from cake.agent.resources import Operator
from cake.agent.start import start_session
from cake.config.options import AttemptOptions, Options
from cake.config.project import find_project

CHECK = "false --continue"


@pytest.mark.parametrize(
    ("options", "kind", "flag"),
    [
        (Options(until=CHECK), "task", "--continue"),
        (Options(until=CHECK), "unattended", "--resume {}"),
        (AttemptOptions(until=CHECK, sandbox_mode="overlay"), "task", "--resume {}"),
        (Options(until=CHECK, no_session=True), "task", None),
    ],
)
async def test_the_advice_fits_the_session(user, repo, model, options, kind, flag):
    user.configure(limits={"max_checks": 1})
    model.script("Done.")
    session = await start_session(find_project(repo), options, Operator(), kind)
    try:
        done = await session.prompt("Fix it.", last=True)
    finally:
        await session.aclose()

    fact = f"the check `{CHECK}` still fails after 1 run; raise [limits] max_checks"
    advice = f", or go on with cake {flag} and the same --until" if flag else ""
    assert done.error == fact + advice.format(session.id[:8])
