"""Real programs that ignore the proxy variables, against servers that the tests run."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.loopback import reserved_port
from tests.support.tools import program


@contextmanager
def running(arguments):
    """`arguments` makes a server's command line from a port."""
    with (
        reserved_port() as port,
        subprocess.Popen(arguments(port), stdout=subprocess.DEVNULL) as server,
    ):
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.02)
            yield port
        finally:
            server.kill()


async def test_redis(native):
    server, client = program("redis-server"), program("redis-cli")
    with running(lambda port: [server, "--bind", "127.0.0.1", "--port", str(port)]) as port:
        refused = await native.fails(f"{client} -p {port} ping")
        assert refused.refused_hosts == [f"127.0.0.1:{port}"]
        await native.open(allow_hosts=refused.refused_hosts)
        assert await native.ok(f"{client} -h localhost -p {port} ping") == "PONG\n"


async def test_curl_without_variables(both, site):
    script = f"env -i curl -sS http://docs.test:{site.port}/"
    assert (await both.fails(script)).refused_hosts == ["docs.test"] and not site.seen
    assert await both.ok(script, hosts=["docs.test"]) == "hello"


async def test_nodes_fetch(secure_site, native, certificates, repo):
    shutil.copy(certificates / "ca.pem", repo)
    fetch = f"fetch('https://docs.test:{secure_site.port}').then(r => r.text()).then(console.log)"
    script = f'NODE_EXTRA_CA_CERTS=ca.pem {program("node")} -e "{fetch}"'
    assert (await native.fails(script)).refused_hosts == ["docs.test"]
    assert await native.ok(script, hosts=["docs.test"]) == "hello\n"


async def test_maven(native, site, repo):
    parent = "<groupId>test</groupId><artifactId>base</artifactId><version>1</version>"
    project = "<project><modelVersion>4.0.0</modelVersion>{}</project>"
    site.page("/test/base/1/base-1.pom", project.format(f"{parent}<packaging>pom</packaging>"))
    (repo / "pom.xml").write_text(
        project.format(
            f"<parent>{parent}</parent><artifactId>crumb</artifactId><repositories><repository>"
            f"<id>central</id><url>http://index.test:{site.port}</url></repository></repositories>"
        )
    )
    (repo / "settings.xml").write_text("<settings/>")  # The usual ones forbid plain HTTP.
    await native.open(allow_hosts=[f"index.test:{site.port}"])
    await native.ok(f"{program('mvn')} -B -gs settings.xml -Dmaven.repo.local=got validate")
    assert (repo / "got/test/base/1/base-1.pom").exists()


async def test_ssh(native, repo):
    sshd, ssh = program("sshd"), program("ssh")
    for name in ("host", "key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", repo / name], check=True)
    options = {
        "ListenAddress": "127.0.0.1",
        "HostKey": repo / "host",
        "AuthorizedKeysFile": repo / "key.pub",
        "ForceCommand": "echo arrived",
        "StrictModes": "no",
        "UsePAM": "yes" if os.geteuid() == 0 else "no",
        "PidFile": "none",
    }
    (repo / "sshd").write_text("".join(f"{name} {value}\n" for name, value in options.items()))
    with running(lambda port: [sshd, "-De", "-f", repo / "sshd", "-p", str(port)]) as port:
        flags = "-TF none -o StrictHostKeyChecking=no -o UserKnownHostsFile=known -i key"
        script = f"{ssh} {flags} -p {port} {getpass.getuser()}@docs.test"
        assert (await native.fails(script)).refused_hosts == ["docs.test"]
        assert "arrived" in await native.ok(script, hosts=[f"docs.test:{port}"])
