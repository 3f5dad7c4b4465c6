import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from cake.config.layers import parse_settings
from cake.config.load import resolve, with_flags
from cake.config.options import Options
from cake.config.project import find_project
from cake.config.settings import ModelSettings, Settings
from cake.core.trust.config import load_trusted
from cake.errors import SetupError

MODEL = '[[models]]\nname = "zen"\nmodel = "m"\nbase_url = "http://llm.test/v1"\n'


@pytest.fixture
def load(user, repo):
    def load(own="", project=None, **options):
        (user.config / "settings.toml").write_bytes(own.encode())
        if project is not None:
            (repo / ".cake").mkdir(exist_ok=True)
            (repo / ".cake/settings.toml").write_text(project)
        return load_trusted(find_project(), Options(trust_project=True, **options))

    return load


def test_no_files_give_the_safe_defaults(repo):
    settings = load_trusted(find_project(), Options()).settings
    assert settings == Settings()
    assert settings.judge.enabled and settings.access == "workspace-write"


def test_precedence_runs_from_flags_down_to_global_settings(load):
    own, own_profile = 'default_model = "global"\n', '[profiles.p]\ndefault_model = "global-p"\n'
    top, profile = 'default_model = "project"\n', '[profiles.p]\ndefault_model = "project-p"\n'
    chosen = [
        load(own + own_profile),
        load(own + own_profile, top),
        load(own + own_profile, top, profile="p"),
        load(own + own_profile, top + profile, profile="p"),
        load(own + own_profile, top + profile, profile="p", model="flag"),
    ]
    names = [each.settings.default_model for each in chosen]
    assert names == ["global", "project", "global-p", "project-p", "flag"]


def test_a_model_is_replaced_as_a_unit(load):
    own = f"{MODEL}temperature = 1\n{MODEL.replace('zen', 'other')}"
    zen, other = load(own, f"{MODEL}top_p = 0.5").settings.models
    assert (zen.temperature, zen.top_p, other.name) == (None, 0.5, "other")


def test_lists_merge_limits_overlay_and_a_url_policy_is_replaced(load, user):
    for name in "abc":
        (user.home / name).mkdir()
    settings = load(
        """directories = ["~/a", "~/missing"]
        tools = {include = ["Bash"], exclude = ["Edit"], bash.judge.allowlist = ["one"]}
        limits = {max_turns = 3, max_tool_calls = 4}
        url_policy = {default = "deny", allow = ["x"]}
        profiles.p.directories = ["~/c", "~/a"]""",
        """directories = ["../b"]
        tools = {include = ["Read"], exclude = ["Grep"], bash.judge.allowlist = ["two "]}
        limits.max_turns = "unlimited"
        url_policy.deny = ["y"]""",
        profile="p",
    ).settings
    assert settings.directories == tuple(user.home / name for name in "abc")
    assert settings.judge.allowlist == ("one", "two ")
    assert (settings.tools.include, settings.tools.exclude) == (("Read",), ("Edit", "Grep"))
    assert (settings.limits.max_turns, settings.limits.max_tool_calls) == (None, 4)
    assert (settings.url_policy.allow, settings.url_policy.deny) == ((), ("y",))


def test_project_paths_mean_the_same_from_a_subfolder(load, repo, monkeypatch):
    (repo / "sub").mkdir()
    monkeypatch.chdir(repo / "sub")
    settings = load('skills.path = "one:/two"', 'system_prompt = ".cake/p.md"').settings
    assert settings.system_prompt == repo / ".cake/p.md"
    assert settings.skills.path == f"{repo}/sub/one:/two"


def test_unknown_keys_are_named_with_their_section(load, user):
    trusted = load(f'access = "danger-full-access"\n{MODEL}temparature = 1\n[sandbox]\nmod = 1')
    assert trusted.settings.access == "workspace-write"
    said = "\n".join(trusted.warnings)
    assert (
        f"{user.config}/settings.toml: unknown key 'temparature' in [[models]] entry 'zen'" in said
    )
    assert "'mod' in [sandbox]; ignored (did you mean 'mode'?)" in said
    assert "'access' in the top level" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = ", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (1 << 20) + "\n", "1 MiB", id="large"),
        ("```toml\n[git]\n```", "Line 1 has a code fence"),
        ("# a\xa0note\n[git]\npush =\xa0[]", "Line 3 has a no-break space"),
        ("default_model = \u201ca\u201d", "Line 1 has curly quotes"),
        ("limits.max_cost = '2.5'", "should be a valid number, without quotes"),
        ("limits.max_memory_mb = '4096'", "should be a valid integer, without quotes"),
        ("secrets.mask = 'false'", "should be a valid boolean, without quotes"),
        ("limits.check_timeout_secs = 'unlimited'", "should be a valid integer"),
        ("kubernetes.namespace = 'My Team'", "small letters, digits and dashes"),
        ("[models]\nname = 'a'", "double brackets"),
        ("[[models]]\nname = 'a'", "needs the key 'model'"),
        ("[[models]]\nname = 'a'\nmodel = 'b'", "needs a base_url"),
        (MODEL.replace("zen", "Zen!"), "name in [[models]] entry 'Zen!'"),
        (MODEL + MODEL, "defined twice"),
        (MODEL + "temperature = nan", "temperature"),
        ("[[profiles.p.models]]\nname = 'a'", "cannot define models"),
        ("limits.max_turns = 0", '"unlimited"'),
        ("limits.max_turns = true", '"unlimited"'),
        ("sandbox.mode = 'staged'", "'bind', 'overlay' or 'ephemeral'"),
        ("sandbox = 'off'", "must be a table"),
        ("directories = '/tmp'", "directories in the top level"),
        ("directories = [1]", "should be a valid string"),
        ("sandbox.env = 'CI'", "should be a valid array"),
        ("sandbox.cpus = '2'", "cpus in [sandbox]: should be a valid number"),
        (MODEL + "seed = true", "should be a valid integer"),
        ("directories = ['']", "at least 1 character"),
        ('directories = ["\\u0000"]', "NUL"),
        ("tools.bash.judge.enabled = 'no'", "boolean"),
        ("tools.bash.judge.model = 'absent'", "unknown model 'absent'"),
    ],
)
def test_a_bad_file_names_itself_and_the_cause(load, text, message):
    with pytest.raises(SetupError, match=f"settings.toml.*{re.escape(message)}"):
        load(text)


def test_a_pasted_key_is_not_echoed(load):
    with pytest.raises(SetupError, match="name of a variable") as caught:
        load(f'{MODEL}api_key_env = "sk-secret"')
    assert "sk-secret" not in str(caught.value)


def test_an_unknown_profile_lists_the_known(load):
    with pytest.raises(SetupError, match="names are: review"):
        load("[profiles.review]", profile="reveiw")


def test_a_bom_and_crlf_change_nothing(load):
    assert load("\ufeff" + MODEL.replace("\n", " \r\n")).settings == load(MODEL).settings


def test_the_environment_and_flags_are_folded_in(load, monkeypatch, user):
    text = "[tools.bash.judge]\nenabled = true\nmodel = 'inert'\ntimeout_secs = -2"
    monkeypatch.setenv("CAKE_JUDGE", "off")
    monkeypatch.setenv("CAKE_SANDBOX", "0")
    settings = load(text, add_dir=(Path(".."),), sandbox_mode="overlay").settings
    assert (settings.judge.enabled, settings.judge.timeout_secs) == (False, 1)
    assert (settings.access, settings.sandbox.mode) == ("danger-full-access", "overlay")
    assert settings.sandbox.read_only == (user.home,)
    assert load(text, sandbox="read-only").settings.access == "read-only"


def test_the_variable_can_turn_the_judge_back_on(load, monkeypatch):
    monkeypatch.setenv("CAKE_JUDGE", "on")
    assert load(project="tools.bash.judge.enabled = false").settings.judge.enabled


def test_stray_spaces_go_from_lists_of_names_but_not_of_exact_text(load):
    text = f'{MODEL}stop = ["\\n"]\n[sandbox]\ndeny_hosts = [" a.test "]\n'
    settings = load(f'{text}[tools.bash.judge]\nallowlist = ["ls "]').settings
    assert settings.sandbox.deny_hosts == ("a.test",)
    assert (settings.models[0].stop, settings.judge.allowlist) == (("\n",), ("ls ",))


def test_a_mistyped_switch_leaves_the_judge_on(load, monkeypatch):
    monkeypatch.setenv("CAKE_JUDGE", "of")
    trusted = load()
    assert trusted.settings.judge.enabled and "CAKE_JUDGE=of is ignored" in trusted.warnings[0]


def test_a_reasoning_flag_sets_aside_the_other_kind():
    model = ModelSettings(name="a", model="b", reasoning_max_tokens=9, max_output_tokens=1)
    assert with_flags(model, Options()) == model
    flagged = with_flags(model, Options(reasoning_effort="low", max_tokens=5))
    assert (flagged.reasoning_effort, flagged.reasoning_max_tokens) == ("low", None)
    assert flagged.max_output_tokens == 5


@pytest.mark.parametrize("entry", ["out", "out/inner", "~/project/out", "../sibling", "~/shared/x"])
def test_a_planted_link_cannot_steer_a_grant(load, user, repo, entry):
    (user.home / ".ssh/inner").mkdir(parents=True)
    (user.home / "shared").mkdir()
    for link in (repo / "out", user.home / "sibling", user.home / "shared/x"):
        link.symlink_to(user.home / ".ssh")
    trusted = load(f'directories = ["~/shared"]\nsandbox.read_only = ["{entry}"]')
    assert trusted.settings.sandbox.read_only == ()
    assert "is not granted" in trusted.warnings[0]


def test_the_users_own_links_and_links_within_the_project_are_granted(load, user, repo):
    (user.home / "real").mkdir()
    (user.home / "alias").symlink_to("real")
    (repo / "readme").symlink_to("README.md")
    granted = load('sandbox.read_only = ["~/alias", "readme"]').settings.sandbox.read_only
    assert granted == (user.home / "alias", repo / "README.md")


def test_add_dir_follows_only_links_that_no_command_could_have_made(load, user, repo):
    (user.home / "private").mkdir()
    for link in (repo / "data", user.home / "alias"):
        link.symlink_to(user.home / "private")
    trusted = load("", add_dir=(Path("data"), Path("../alias")))
    assert trusted.settings.sandbox.read_only == (user.home / "alias",)
    assert re.match(r"--add-dir: .*/data' is not granted.*/private", trusted.warnings[0])


def test_a_socket_may_be_named_by_its_variable(load, user, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(user.home / ".gitconfig"))
    sockets = load('sandbox.sockets = ["$SSH_AUTH_SOCK"]').settings.sandbox.sockets
    assert sockets == (user.home / ".gitconfig",)


def test_a_plain_start_imports_no_heavy_library(user, repo):
    (user.config / "settings.toml").write_text(MODEL)
    script = """import sys
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.trust.config import load_trusted
from cake.extensions import hooks, tools
load_trusted(find_project(), Options())
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert "cake.config.load" in loaded and not {"mcp", "jsonschema"} & set(loaded.split())


INNER = "profiles bash judge path writable sockets max_turns rubric_file timeout_secs enabled"
KEYS = st.sampled_from([*Settings.model_fields, *ModelSettings.model_fields, *INNER.split()])
VALUES = st.recursive(
    st.text(max_size=8) | st.integers() | st.floats() | st.booleans() | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(st.dictionaries(KEYS, VALUES, max_size=2).map(tomli_w.dumps) | st.text())
def test_any_file_loads_or_is_refused_cleanly(repo, text):
    try:
        files = [parse_settings(text, Path("settings.toml"), repo)]
        assert resolve(files, find_project(), Options()).settings.access == "workspace-write"
    except SetupError as error:
        assert "settings.toml" in str(error)


def test_settings_that_would_do_nothing_get_a_pointer(load):
    judge, key = load('[judge]\nmodel = "x"\n[sandbox]\nenv = ["CI", "OPENAI_API_KEY"]').warnings
    assert "[tools.bash.judge]" in judge and "OPENAI_API_KEY" in key
