from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from cake.config.project import find_project
from cake.config.settings import GitSettings, SandboxSettings, Settings
from cake.core.sandbox.launch import open_sandbox
from tests.support.forge import PASSWORD, Forge, sshd
from tests.support.user import git


@pytest.fixture
def origin(request, user, repo, tmp_path, certificates, free_port):
    """The project's remote, over `http`, `https` or `ssh`, with `other.git` beside it."""
    kind, root = getattr(request, "param", "http"), tmp_path / "forge"
    for name in ("app.git", "other.git"):
        git(repo, "clone", "-q", "--bare", "--template=", ".", root / name)
    with ExitStack() as stack:
        server = None
        if kind == "ssh":
            config = stack.enter_context(sshd(tmp_path / "ssh", port := free_port()))
            git(repo, "config", "--global", "core.sshCommand", f"ssh -F {config}")
            base = f"forge:{root}"
        else:
            server = stack.enter_context(Forge(root, certificates if kind == "https" else None))
            port = server.server_port
            base = f"{kind}://{'docs.test' if kind == 'https' else '127.0.0.1'}:{port}"
            (user.home / ".git-credentials").write_text(
                base.replace("//", f"//ada:{PASSWORD}@") + "\n"
            )
            git(repo, "config", "--global", "credential.helper", "store")
            git(repo, "config", "--global", "http.sslCAInfo", certificates / "ca.pem")
        url, bare = f"{base}/app.git", root / "app.git"
        git(repo, "remote", "add", "origin", url)

        async def open_in(box, push=(), access="workspace-write", **sandbox):
            sandbox = {"allow_hosts": [f"127.0.0.1:{port}", "docs.test"]} | sandbox
            settings = Settings(
                access=access,
                git=GitSettings(push=push),
                sandbox=SandboxSettings(**box.choice | sandbox),
            )
            box.sandbox = await open_sandbox(find_project(), settings)
            box.opened.append(box.sandbox)

        yield SimpleNamespace(
            url=url,
            base=base,
            port=port,
            bare=bare,
            server=server,
            open_in=open_in,
            refs=lambda: git(bare, "show-ref"),
        )


@pytest.fixture(autouse=True)
def _no_authority_from_the_machine(monkeypatch):
    monkeypatch.delenv("GIT_SSL_CAINFO", raising=False)
