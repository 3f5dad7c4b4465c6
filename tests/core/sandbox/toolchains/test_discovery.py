"""The user's toolchains run inside, and a project's files open nothing else."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.sandbox import write
from tests.support.tools import on_host, program

PRINT_LIBRARY = '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/../lib/data"'


def unpack_python(prefix):
    """A working Python of its own under `prefix`."""
    real = Path("/usr/bin/python3").resolve()
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(real, prefix / "bin/python3")
    library = write(prefix / "lib/data", "library").with_name(real.name)
    library.mkdir()
    for part in Path("/usr/lib", real.name).iterdir():
        (library / part.name).symlink_to(part)
    return prefix / "bin/python3"


def uv_project(folder, python, flags=""):
    write(folder / "pyproject.toml", '[project]\nname = "a"\nversion = "1"\n')
    on_host(f"{python} -m venv --without-pip {flags} .venv", folder)
    return write(folder / ".venv/mine")


@pytest.mark.parametrize(
    ("place", "folder"), [("tools/deep/py", "."), (".local", "."), ("py", "packages/api")]
)
async def test_a_venv_runs_on_a_python_anywhere_in_the_home(native, repo, user, place, folder):
    prefix = user.home / place
    mine = uv_project(repo / folder, unpack_python(prefix))
    notes = [write(prefix / "notes"), write(user.home / ".local/share/notes")]
    code = "import sys; print(sys.prefix, sys.base_prefix)"
    script = f"cd {folder}; {program('uv')} run -q --offline python -c '{code}'"
    assert await native.ok(script) == f"{mine.parent} {prefix}\n"
    assert mine.exists()
    for note in notes:
        await native.fails(f"cat {note}")


@pytest.mark.parametrize("flags", ["--symlinks", "--copies"])
async def test_uv_spares_a_venv_whose_python_is_not_shown(current_box, repo, user, flags):
    python = unpack_python(user.make_repo("other") / "py")
    mine = uv_project(repo, python, flags)
    await current_box.open_with(uv := program("uv"))
    await current_box.fails(f"cat {python}")
    assert await current_box.ok(f"{uv} run -q --offline python -c 'print(1)'") == "1\n"
    assert mine.exists()


@pytest.mark.parametrize("trick", ["link", "pyvenv.cfg", "whole venv"])
async def test_a_planted_venv_opens_nothing(native, repo, user, trick):
    private = user.home / "private"
    files = [write(private / "bin/python", mode=0o755), write(private / "lib/secret")]
    files.append(write(private / "pyvenv.cfg"))
    if trick == "whole venv":
        (repo / ".venv").symlink_to(private)
    else:
        write(repo / ".venv/pyvenv.cfg", f"home = {private}/bin\n" * (trick == "pyvenv.cfg"))
        (repo / ".venv/bin").mkdir()
        (repo / ".venv/bin/python").symlink_to(files[0] if trick == "link" else "none")
    await native.fails(" || ".join(f"cat {file}" for file in files))


async def test_a_named_python_opens_no_folder_that_it_links_to(native, repo, user):
    uv_project(repo, unpack_python(user.home / "py"))
    secret = write(user.home / "papers/secret")
    (user.home / "py/share").symlink_to(secret.parent)
    await native.ok(".venv/bin/python -V")
    await native.fails(f"cat {secret}")


async def test_a_venv_may_be_a_link_into_a_store_of_them(native, repo, user):
    on_host(f"{unpack_python(user.home / 'py')} -m venv --without-pip ~/.virtualenvs/a")
    (repo / ".venv").symlink_to(user.home / ".virtualenvs/a")
    secrets = write(repo / ".venv/bin/postactivate", "export KEY=hunter2")
    assert "Python 3" in await native.ok(".venv/bin/python -V")
    assert await native.ok(f"cat {secrets}") == ""


async def test_a_script_on_path_runs_on_its_own_environment(native, user, monkeypatch):
    on_host(f"{unpack_python(user.home / 'py')} -m venv --without-pip ~/envs/tool")
    write(user.home / "bin/tool", f"#!{user.home}/envs/tool/bin/python\nprint(7)", 0o755)
    monkeypatch.setenv("PATH", f"{user.home}/bin:{os.environ['PATH']}")
    assert await native.ok("tool") == "7\n"


async def test_conda_environments_run_without_their_credentials(native, user):
    roots = [user.home / name for name in ("miniforge3", ".conda/envs/a", "elsewhere/b")]
    write(user.home / ".conda/environments.txt", f"{roots[2]}\r\n")
    write(user.home / ".conda/tokens/a.token", "hunter2")
    for root in roots:
        write(root / "conda-meta/history")
        write(root / "lib/data", "library")
        write(root / "bin/tool", PRINT_LIBRARY, 0o755)
        for name in (".condarc", "conda-meta/state", "pkgs/urls.txt"):
            write(root / name, "hunter2")
        write(root / "etc/conda/activate.d/env_vars.sh", "export KEY=hunter2")
    for root in roots:
        assert await native.ok(f"{root}/bin/tool; cat {root}/.condarc") == "library"
    await native.fails("grep -rsq hunter2 ~")


@pytest.mark.parametrize("part", [".", "packages/cli"])
async def test_another_project_on_path_shows_only_that_folder(native, user, monkeypatch, part):
    other = user.make_repo("other") / part
    write(other / "bin/tool", "#!/bin/sh\necho ran", 0o755)
    monkeypatch.setenv("PATH", f"{other}/bin:{os.environ['PATH']}")
    source = write(other / "lib/source")
    assert await native.ok("tool") == "ran\n"
    await native.fails(f"cat {source}")


async def test_a_go_that_was_unpacked_by_hand_finds_its_library(native, user, monkeypatch):
    real, root = Path(on_host(f"{program('go')} env GOROOT").strip()), user.home / "dl/go"
    (root / "bin").mkdir(parents=True)
    shutil.copy(real / "bin/go", root / "bin")
    (root / "pkg/tool").mkdir(parents=True)
    write(root / "src/mine/mine.go", "package mine\n")
    monkeypatch.setenv("PATH", f"{root}/bin:{os.environ['PATH']}")
    assert await native.ok("go list -f '{{.Dir}}' mine") == f"{root}/src/mine\n"


@pytest.mark.parametrize("current_box", ["native", "landlock"], indirect=True)
async def test_mise_picks_the_same_versions(current_box, repo, user, monkeypatch):
    data = user.home / ".local/share/mise"
    for version in ("1.0.0", "2.0.0", "3.0.0"):
        write(data / f"installs/node/{version}/bin/node", f"#!/bin/sh\necho {version}", 0o755)
    config = '[tools]\nnode = "1.0.0"\n[env]\nTOKEN = "hunter2"\n'
    write(user.home / ".config/mise/config.toml", config)
    write(repo / "a/.tool-versions", "node 2.0.0\n")
    write(repo / "b/mise.toml", '[tools]\nnode = "3.0.0"\n[env]\nA = "b"\n')
    (data / "shims").mkdir()
    (data / "shims/node").symlink_to(program("mise"))
    monkeypatch.setenv("PATH", f"{data}/shims:{os.environ['PATH']}")
    await current_box.open(network="none")
    script = "export MISE_OFFLINE=1; for d in . a b; do (cd $d; node); done"
    assert await current_box.ok(script) == "1.0.0\n2.0.0\n3.0.0\n"
    await current_box.fails("grep -rsq hunter2 ~/.config")


async def test_asdf_reads_the_same_version_files_but_gets_no_hook(native, user):
    write(user.home / ".asdfrc", "legacy_version_file = yes\npre_nodejs_node = echo hunter2\n")
    assert await native.ok("cat ~/.asdfrc") == "legacy_version_file=yes\n"


async def test_version_files_above_the_project_apply_until_they_go(native, user, monkeypatch):
    (user.home / "work").mkdir()
    monkeypatch.chdir(user.make_repo("work/app"))
    write(user.home / ".tool-versions", "nodejs 1\r\n")
    near = write(user.home / "work/.tool-versions", "nodejs 2\n")
    assert await native.ok("cat ~/.tool-versions ../.tool-versions") == "nodejs 1\nnodejs 2\n"
    await native.close()
    near.unlink()
    assert await native.ok("cat ~/.tool-versions ../.tool-versions") == "nodejs 1\n"


async def test_a_named_python_opens_only_what_python_needs(native, repo, user):
    uv_project(repo, unpack_python(prefix := user.home / "opt"))
    others = [write(prefix / name) for name in ("bin/deploy", "lib/app/a", "share/a", "ssl/key")]
    needed = [write(prefix / name) for name in ("lib/libz.so.1", "include/python3.99/Python.h")]
    await native.ok(f".venv/bin/python -c 'import json' && cat {needed[0]} {needed[1]}")
    await native.fails(" || ".join(f"cat {file}" for file in others))


@pytest.mark.parametrize("sign", [".hg/store", "package.json", "env/pyproject.toml"])
async def test_a_named_python_opens_no_project_that_is_not_in_git(native, repo, user, sign):
    uv_project(repo, python := unpack_python(user.home / "other/env"))
    write(user.home / "other/env/conda-meta/history")
    write(user.home / "other" / sign)
    await native.fails(f"test -e {python}")


async def test_a_local_folder_on_another_disk_is_no_toolchain(native, user, monkeypatch):
    moved = user.home / "disk/local"
    moved.parent.mkdir()
    (user.home / ".local").mkdir(exist_ok=True)
    (user.home / ".local").rename(moved)
    (user.home / ".local").symlink_to(moved)
    write(moved / "bin/tool", "#!/bin/sh\necho ran", 0o755)
    notes = write(moved / "share/notes")
    monkeypatch.setenv("PATH", f"{user.home}/.local/bin:{os.environ['PATH']}")
    assert await native.ok("tool") == "ran\n"
    await native.fails(f"cat {notes}")


async def test_the_users_data_folder_is_no_part_of_a_toolchain(native, user, monkeypatch):
    write(user.home / "xdg/bin/tool", "#!/bin/sh\necho ran", 0o755)
    notes = write(user.home / "xdg/share/notes")
    monkeypatch.setenv("XDG_DATA_HOME", str(notes.parent))
    monkeypatch.setenv("PATH", f"{user.home}/xdg/bin:{os.environ['PATH']}")
    assert await native.ok("tool") == "ran\n"
    await native.fails(f"cat {notes}")


async def test_a_toolchain_runs_through_a_chain_of_links(native, user, monkeypatch):
    root = user.home / "sdks/tool-1.2"
    write(root / "bin/tool", PRINT_LIBRARY, 0o755)
    write(root / "lib/data", "library")
    (user.home / "sdks/current").symlink_to("tool-1.2")
    for link, target in (("alt/tool", "../sdks/current/bin/tool"), ("bin/tool", "../alt/tool")):
        (user.home / link).parent.mkdir()
        (user.home / link).symlink_to(target)
    monkeypatch.setenv("PATH", f"{user.home}/bin:{os.environ['PATH']}")
    assert await native.ok("tool") == "library"
