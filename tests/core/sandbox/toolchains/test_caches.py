"""The user's caches are warm inside, and never written."""

import hashlib
import json
import shutil
import zipfile

import pytest

from tests.core.sandbox.test_everyday import wheel
from tests.support.sandbox import write
from tests.support.tools import contents, on_host, program, registry
from tests.support.user import REAL_HOME, git


@pytest.fixture
def cache(user):
    return write(user.home / ".npm/_cacache/entry", "host\n").parent


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "index/tiny").mkdir(parents=True)
    wheel(folder)
    return folder.parent


async def offline(box, cache, script, *toolchains):
    before = contents(cache)
    await box.open(network="none", read_only=toolchains if box.backend == "docker" else [])
    output = await box.ok(script)
    await box.close()
    assert before and contents(cache) == before
    return output


async def test_additions_last_and_stay_off_the_host(mounted_box, cache):
    before = contents(cache)
    await mounted_box.ok("cd ~/.npm/_cacache; echo inside >> entry; mkdir d; echo new > d/new")
    await mounted_box.close()
    assert await mounted_box.ok("cd ~/.npm/_cacache; cat entry d/new") == "host\ninside\nnew\n"
    await mounted_box.close()
    assert contents(cache) == before


async def test_two_sessions_at_once_both_write(native, cache):
    first = await native.open()
    await native.ok("echo one >> ~/.npm/_cacache/entry")
    await native.open()
    assert await native.ok("cd ~/.npm/_cacache; echo two >> entry; cat entry") == "host\ntwo\n"
    assert await first.read(f"{cache}/entry", limit=99) == b"host\none\n"


@pytest.mark.parametrize("why", ["read-only", "no upper layer"])
async def test_without_a_place_on_disk_additions_last_for_the_session(native, cache, user, why):
    if why == "no upper layer":
        await native.ok("true")
        await native.close()
        [work] = user.home.glob(".cache/cake/homes/*.caches/0/*/work")
        shutil.rmtree(work)
        work.touch()
    await native.open("read-only" if why == "read-only" else "workspace-write")
    assert await native.ok("cd ~/.npm/_cacache; echo two >> entry; cat entry") == "host\ntwo\n"
    assert (cache / "entry").read_text() == "host\n"


async def test_logs_and_git_configuration_stay_out(mounted_box, user, cache):
    for name in (
        ".cache/uv/CACHEDIR.TAG",
        "go/pkg/mod/cache/download/a",
        ".cache/pre-commit/repo1/a",
    ):
        write(user.home / name)
    await mounted_box.open()
    await mounted_box.close()
    for name in (
        *(".npm/_logs/a.log", ".cache/uv/unknown/a", ".cache/pip/log", ".cargo/git/db/a/config"),
        *(".cache/pre-commit/repo1/.git/config", ".cache/pre-commit/patch1"),
        ".cargo/registry/index/a/.git/config",
    ):
        write(user.home / name, "hunter2")
    await mounted_box.open()
    for later in (
        "go/pkg/mod/cache/vcs/a/config",
        ".cache/uv/git-v0/a",
        ".cache/pre-commit/patch2",
    ):
        write(user.home / later, "hunter2")
    await mounted_box.ok("cat ~/go/pkg/mod/cache/download/a")
    await mounted_box.fails("grep -rsq hunter2 ~")


async def test_a_cache_behind_a_planted_link_is_not_shown(native, repo, user, monkeypatch):
    (repo / "cache").symlink_to(write(user.home / "private/_cacache/a", "hunter2").parent.parent)
    monkeypatch.setenv("npm_config_cache", str(repo / "cache"))
    await native.fails("grep -rsq hunter2 ~")


@pytest.mark.parametrize("name", ["~/.npm", "~/.npm/_cacache/entry"])
async def test_hide_closes_a_cache(mounted_box, cache, name):
    await mounted_box.open(hide=[name])
    await mounted_box.fails(f"cat {cache}/entry")
    await mounted_box.ok(f"mkdir -p {cache}; touch {cache}/new")


async def test_uv_installs_from_a_moved_cache(mounted_box, user, index, tmp_path, monkeypatch):
    uv = program("uv")
    monkeypatch.setenv("UV_CACHE_DIR", str(moved := tmp_path / "moved"))
    install = f"{uv} -q pip install -p python3 --target"
    with registry(index) as url:
        write(user.home / ".config/uv/uv.toml", f'[[index]]\nurl = "{url}"\ndefault = true\n')
        on_host(f"{install} ~/first tiny")
    # The second one unpacks into the cache, which renames across its folders.
    script = f"{install} got --offline tiny; ls got/tiny.py; {install} more tiny-*.whl"
    shutil.copy(next(index.rglob("*.whl")), ".")
    assert await offline(mounted_box, moved, script, uv) == "got/tiny.py\n"


async def test_pip_installs_from_its_cache(native, user, index):
    pip = "/usr/bin/python3 -m pip -q --disable-pip-version-check install --target"
    with registry(index) as url:
        write(user.home / ".config/pip/pip.conf", "[global]\ntrusted-host = 127.0.0.1\nretries = 0")
        # pip asks an index anew each time, so only a file's own URL works without a network.
        wanted = f"{url}/tiny/tiny-1-py3-none-any.whl"
        on_host(f"{pip} ~/first {wanted}")
    output = await offline(native, user.home / ".cache/pip", f"{pip} got {wanted}; ls got/tiny.py")
    assert output.endswith("got/tiny.py\n")


async def test_npm_installs_from_its_cache(native, repo, user, tmp_path):
    npm, served = program("npm"), tmp_path / "served"
    write(served / "package/package.json", '{"name": "tiny", "version": "1.0.0"}')
    on_host("tar czf tiny.tgz package", served)
    write(repo / "package.json", "{}")
    with registry(served) as url:
        version = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{url}/tiny.tgz"}}
        write(served / "tiny", json.dumps({"name": "tiny", "versions": {"1.0.0": version}}))
        write(
            user.home / ".npmrc", f"registry={url}\naudit=false\nupdate-notifier=false\ncache=~/n"
        )
        on_host(f"{npm} install -s tiny@1; rm -r node_modules")
    script = f"{npm} ci -s --offline; ls node_modules"
    assert await offline(native, user.home / "n", script) == "tiny\n"


@pytest.mark.parametrize("store", [".local/share/pnpm/store", "moved/store"])
async def test_pnpm_finds_the_users_store(native, repo, user, store):
    entry = write(user.home / store / "v10/entry", "warm")
    if store.startswith("moved"):
        write(user.home / ".config/pnpm/rc", f"store-dir={user.home / store}\n")
    write(repo / "web/package.json", "{}")
    script = f'cd web; cat "$({program("pnpm")} store path)/entry"'
    assert await offline(native, entry.parent, script) == "warm"


async def test_go_finds_its_modules(native, repo, user, tmp_path):
    go, module = program("go"), "module a.example/tiny\n"
    folder = write(tmp_path / "served/a.example/tiny/@v/v1.0.0.mod", module).parent
    write(folder / "v1.0.0.info", '{"Version": "v1.0.0"}')
    with zipfile.ZipFile(folder / "v1.0.0.zip", "w") as archive:
        archive.writestr("a.example/tiny@v1.0.0/go.mod", module)
        archive.writestr("a.example/tiny@v1.0.0/tiny.go", "package tiny\n")
    write(repo / "go.mod", "module app\ngo 1.19\nrequire a.example/tiny v1.0.0\n")
    with registry(tmp_path / "served") as url:
        write(user.home / ".config/go/env", f"GOPROXY={url}\nGOSUMDB=off\nGOPATH={user.home}/g\n")
        on_host(f"{go} mod download -modcacherw a.example/tiny")
    assert await offline(native, user.home / "g", f"{go} build a.example/tiny") == ""


async def test_cargo_builds_from_its_cache(native, repo, user, tmp_path, monkeypatch):
    cargo, served = program("cargo"), tmp_path / "served"
    monkeypatch.setenv("RUSTUP_HOME", str(REAL_HOME / ".rustup"))
    write(served / "tiny-1.0.0/Cargo.toml", '[package]\nname = "tiny"\nversion = "1.0.0"\n')
    write(served / "tiny-1.0.0/src/lib.rs", "")
    on_host("tar czf tiny.crate tiny-1.0.0", served)
    checksum = hashlib.sha256((served / "tiny.crate").read_bytes()).hexdigest()
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "cksum": checksum, "features": {}}
    index = user.make_repo("index")
    write(index / "ti/ny/tiny", json.dumps(entry))
    needs = '[dependencies]\ntiny = { version = "1", registry = "ours" }'
    write(repo / "Cargo.toml", f'[package]\nname = "app"\nversion = "1.0.0"\n{needs}')
    write(repo / "src/lib.rs", "extern crate tiny;")
    write(user.home / ".cargo/config.toml", f'[registries.ours]\nindex = "file://{index}"\n')
    with registry(served) as url:
        write(index / "config.json", json.dumps({"dl": url + "/{crate}.crate"}))
        on_host("git add -A; git commit -qm tiny", index)
        on_host(f"{cargo} -q fetch")
    await offline(native, user.home / ".cargo", f"{cargo} -q check --offline")


async def test_maven_resolves_through_its_mirror_and_cache(native, repo, user, tmp_path):
    # Java takes the home from the account, and not from HOME.
    mvn = f'MAVEN_OPTS="-Duser.home=$HOME -XX:TieredStopAtLevel=1" {program("mvn")} -q validate'
    name = "<groupId>a</groupId><artifactId>parent</artifactId><version>1</version>"
    pom = "<project><modelVersion>4.0.0</modelVersion>{}<packaging>pom</packaging></project>"
    write(tmp_path / "served/a/parent/1/parent-1.pom", pom.format(name))
    write(repo / "pom.xml", pom.format(f"<parent>{name}</parent><artifactId>app</artifactId>"))
    with registry(tmp_path / "served") as url:
        mirror = f"<mirror><id>ours</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror>"
        write(user.home / ".m2/settings.xml", f"<settings><mirrors>{mirror}</mirrors></settings>")
        on_host(mvn)
    await offline(native, user.home / ".m2", f"{mvn} --offline")


async def test_pre_commit_runs_a_hook_that_the_user_installed(native, repo, user):
    hooks = user.make_repo("hooks")
    write(hooks / "say", "#!/bin/sh\necho hook ran", 0o755)
    write(hooks / ".pre-commit-hooks.yaml", "[{id: a, name: a, entry: say, language: script}]")
    on_host("git add -A; git commit -qm hook", hooks)
    source = {"repo": str(hooks), "rev": git(hooks, "rev-parse", "HEAD").strip()}
    config = {"repos": [source | {"hooks": [{"id": "a"}]}]}
    write(repo / ".pre-commit-config.yaml", json.dumps(config))
    on_host(f"{program('pre-commit')} install-hooks")
    assert "hook ran" in await offline(
        native, user.home / ".cache/pre-commit", "pre-commit run -av"
    )
