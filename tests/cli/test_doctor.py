import json

from cake.core.sandbox.backends.landlock_only import landlock_gaps, running_abi


def test_doctor_reports_walls_and_models(repo, user, model):
    report = json.loads(user.cake("doctor", "--json").stdout)
    assert (report["ok"], report["backend"], report["overlay"]["ok"]) == (True, "native", True)
    assert {wall["state"] for wall in report["walls"]} == {"holds"}
    assert [(each["role"], each["ok"]) for each in report["models"]] == [
        ("agent", True),
        ("judge", True),
    ]


def test_doctor_fails_with_a_model_and_names_gaps(repo, user, model, monkeypatch):
    monkeypatch.delenv("SCRIPTED_API_KEY")
    text = user.cake("doctor", "--sandbox-backend", "landlock", expect=1).stdout
    assert "FAIL  agent" in text and "SCRIPTED_API_KEY" in text
    assert all(gap in text for gap in landlock_gaps(running_abi()).values())
