"""What a headless run tells the person who started it, and in which order."""

from tests.support.model import bash


def test_a_staged_run_ends_with_what_to_do_next(user, repo, model):
    model.script(bash("touch a"))
    shown = user.cake("--sandbox-mode", "overlay", "--until", "test -e a", "go").stderr
    *_, files, check, staged, after = shown.splitlines()
    assert (files, staged) == ("Files changed: a", "Staged, not yet in the project: 1 added.")
    assert check.startswith("Check passed") and after.startswith("Next: cake diff")


def test_attempts_name_the_model_that_was_found_once(user, repo, model, monkeypatch):
    (user.config / "settings.toml").unlink()
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    shown = user.cake("--attempts", "2", "--until", "true", "go", expect=None).stderr
    assert shown.count("no model is configured") == 1, shown
