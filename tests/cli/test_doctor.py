import json

from cake.cli.doctor import _examine, _lines
from cake.config.settings import SandboxSettings, Settings
from cake.core.sandbox.backends import landlock_only, native
from cake.core.sandbox.backends.landlock_only import landlock_gaps, running_abi


def not_holding(report):
    return {wall["name"]: wall["state"] for wall in report["walls"] if wall["state"] != "holds"}


async def test_a_socket_in_the_project_is_a_gap_below_abi_9(repo, monkeypatch):
    abi = min(running_abi(), 6)
    monkeypatch.setattr(native, "NEWEST_ABI", abi)
    monkeypatch.setattr(landlock_only, "running_abi", lambda: abi)
    report = await _examine(Settings(sandbox=SandboxSettings(backend="native")))
    assert report["ok"] and not_holding(report) == {"project-sockets": "gap"}
    assert "newer kernel" in _lines(report)[-1]


def test_doctor_reports_walls_and_models(repo, user, model):
    report = json.loads(user.cake("doctor", "--json", expect=1).stdout)
    assert report["judge"]["state"] == "weak"  # The scripted one allows everything.
    text = "\n".join(_lines(report))
    assert "WEAK  the judge's verdicts: 6 of 12" in text and "too weak to lean on" in text
    assert "warn  agent" in text and "made no tool call" in text
    assert (report["ok"], report["backend"], report["overlay"]["ok"]) == (False, "native", True)
    assert not_holding(report) == ({} if running_abi() >= 9 else {"project-sockets": "gap"})
    assert [(each["role"], each["ok"]) for each in report["models"]] == [
        ("agent", True),
        ("judge", True),
    ]


def test_doctor_fails_with_a_model_and_names_gaps(repo, user, model, monkeypatch):
    monkeypatch.delenv("SCRIPTED_API_KEY")
    text = user.cake("doctor", "--sandbox-backend", "landlock", expect=1).stdout
    assert "FAIL  agent" in text and "SCRIPTED_API_KEY" in text
    assert all(gap in text for gap in landlock_gaps(running_abi()).values())
