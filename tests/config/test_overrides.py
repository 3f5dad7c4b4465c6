import pytest

from cake.config.options import Options
from cake.config.project import find_project
from cake.core.trust.config import load_trusted
from cake.errors import SetupError


def settings(*overrides, **options):
    return load_trusted(find_project(), Options(overrides=overrides, **options)).settings


def test_set_is_one_more_settings_file(user, model, repo):
    user.configure(limits={"max_turns": 3}, sandbox={"deny_hosts": ["a.example"]})
    got = settings(
        " limits.max_turns = 9",
        "limits.max_cost=unlimited",
        "sandbox.mode=overlay",
        "sandbox.network=host",
        "sandbox.image=a=b\nsandbox.strict=true",
        'sandbox.deny_hosts=["b.example"]',
        'sandbox.deny_hosts=["c.example"]',
        "models.scripted.temperature=0.5",
        sandbox_network="none",
    )
    assert (got.limits.max_turns, got.sandbox.mode, got.sandbox.network) == (9, "overlay", "none")
    assert (got.sandbox.image, got.sandbox.strict) == ("a=b\nsandbox.strict=true", False)
    assert got.sandbox.deny_hosts == ("a.example", "b.example", "c.example")
    assert (got.models[0].temperature, got.models[0].base_url) == (0.5, model.url)
    assert "# --set" in user.cake("config", "limits", "--set", "limits.max_turns=9").stdout


@pytest.mark.parametrize(
    ("assignment", "problem"),
    [
        ("access=danger-full-access", "unknown key 'access'"),
        ("limits.max_turn=1", "did you mean 'max_turns'"),
        ("limits.max_turns=0", "whole number above 0"),
        ("limits.max_cost=nan", "US dollars above 0"),
        ("limits.max_turns", "KEY=VALUE"),
        ("a b=1", "KEY=VALUE"),
        ("sandbox.image=\udcff", "UTF-8"),
        ("profiles.a.default_model=b", "cannot define a profile"),
        ("models.scripted=1", "models.NAME.KEY"),
        ("models.scripted.price_input=1", "both price_input and price_output"),
        ("agent.subagent_model=absent", "unknown model 'absent'"),
    ],
)
def test_a_bad_one_is_refused(user, model, repo, assignment, problem):
    user.use_model(model, priced=False)
    with pytest.raises(SetupError, match=f"--set.*{problem}"):
        settings(assignment)


def test_config_points_out_a_mistyped_default_model(user, model, repo):
    shown = user.cake("config", "default_model", "--set", "default_model=scriptde")
    assert "unknown model 'scriptde'" in shown.stderr and "# --set" in shown.stdout
    assert not user.cake("config", "--set", "default_model=scripted").stderr
