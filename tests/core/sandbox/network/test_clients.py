"""Real programs in the real sandbox, against servers that the tests run."""

import io
import json
import os
import shutil
import tarfile
import zipfile

import pytest

from cake.core.gate.tool import CallContext
from tests.support.internet import Site
from tests.support.model import bash, call
from tests.support.user import git, require


def publish_wheel(site, url, user):
    wheel, name = io.BytesIO(), "crumb-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("crumb.py", "arrived")
        info = "crumb-1.0.dist-info"
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: crumb\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    site.page(f"/{name}", wheel.getvalue())
    site.page("/crumb/", f'<!DOCTYPE html><a href="/{name}">{name}</a>', content_type="text/html")


def publish_tarball(site, url, user):
    manifest, tarball = {"name": "crumb", "version": "1.0.0"}, io.BytesIO()
    with tarfile.open(fileobj=tarball, mode="w:gz") as archive:
        for name, text in {"package.json": json.dumps(manifest), "index.js": "arrived"}.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    site.page("/crumb.tgz", tarball.getvalue())
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"{url}/crumb.tgz"}}}
    listing = {"name": "crumb", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    site.page("/crumb", json.dumps(listing), content_type="application/json")


def publish_repository(site, url, user):
    source = user.make_repo("source")
    (source / "README.md").write_text("arrived")
    git(source, "commit", "-qam", "Arrive")
    git(source, "update-server-info")
    for path in (source / ".git").rglob("*"):
        if path.is_file():
            site.page(f"/{path.relative_to(source)}", path.read_bytes())


def publish_file(site, url, user):
    site.page("/crumb", "arrived")


CLIENTS = {
    "pip": (
        publish_wheel,
        "PIP_CONFIG_FILE=/dev/null {program} --isolated install --disable-pip-version-check"
        " --retries 0 --cert $SSL_CERT_FILE -i {url} --target got crumb",
        "got/crumb.py",
    ),
    "uv": (
        publish_wheel,
        "UV_HTTP_RETRIES=0 {program} --no-config pip install -p python3 --default-index {url}"
        " --target got crumb",
        "got/crumb.py",
    ),
    "npm": (
        publish_tarball,
        "{program} install --prefix . --no-audit --no-update-notifier --fetch-retries 0"
        " --cafile $SSL_CERT_FILE --registry {url} crumb",
        "node_modules/crumb/index.js",
    ),
    "git": (publish_repository, "{program} clone {url}/.git got", "got/README.md"),
    "curl": (publish_file, "{program} -fsS -o got {url}/crumb", "got"),
}


@pytest.mark.parametrize("program", CLIENTS)
async def test_a_download_over_https_needs_its_grant(program, secure_site, open_tools, repo, user):
    path = shutil.which(program, path=os.defpath) or shutil.which(program)
    require(path, program)
    publish, command, result = CLIENTS[program]
    url = f"https://index.test:{secure_site.port}"
    publish(secure_site, url, user)
    command, tools = command.format(program=path, url=url), await open_tools()

    refused = await tools.bash(command)
    assert refused.exit_code and refused.refused_hosts == ["index.test"], refused.text
    assert 'hosts: ["index.test"]' in refused.text and not secure_site.seen

    tools.connections.clear()
    granted = await tools.bash(command, hosts=["index.test"])
    assert granted.exit_code == 0, granted.text
    assert (repo / result).read_text() == "arrived"
    assert {(each.host, each.allowed) for each in tools.connections} == {("index.test", True)}


async def test_many_tunnels_at_once(site, tools):
    urls = f"'http://docs.test:{site.port}/?[1-100]'"
    command = f"curl --no-progress-meter -pZ --parallel-immediate --parallel-max 100 {urls}"
    assert (await tools.bash(command, hosts=["docs.test"])).text.count("hello") == 100


async def test_a_background_process_does_not_inherit_a_later_grant(site, tools):
    get = f"curl -sS http://docs.test:{site.port}/"
    waiting = f"mkfifo /tmp/go /tmp/got; (read </tmp/go; {get} >/tmp/got) >/dev/null 2>&1 &"
    await tools.bash(waiting, hosts=["docs.test"])
    later = await tools.bash(f"echo >/tmp/go; cat /tmp/got; {get}", hosts=["docs.test"])
    assert "has ended, and its grant with it.\nhello" in later.text
    assert len(site.seen) == 1


async def test_a_model_whose_request_nobody_can_grant_is_told_so(site, tools):
    tool, command = tools.by_name["Bash"], f"curl -fs http://docs.test:{site.port}/"
    args = tool.parse({"command": command, "hosts": ["docs.test"]})
    assert "will not help" in (await tool.run(args, CallContext("1", (), print))).text
    assert "will not help" not in (await tools.bash(command)).text
    assert not site.seen


async def test_the_users_proxy_is_used_and_its_password_stays_outside(
    secure_site, company_proxy, open_tools
):
    command = f"curl -sS https://docs.test:{secure_site.port}/; env"
    output = await (await open_tools()).bash(command, hosts=["docs.test"])
    assert output.text.startswith("hello") and "p%40ss" not in output.text
    assert [path for path, _ in company_proxy.seen] == [f"docs.test:{secure_site.port}"]


def test_every_connection_of_a_run_is_in_its_session(model, repo, user, site):
    user.configure(sandbox={"allow_hosts": [f"127.0.0.1:{site.port}"]})
    with Site() as unlisted:
        urls = [f"http://127.0.0.1:{server.port}/" for server in (site, unlisted)]
        model.script(
            *(bash(f"curl -s --noproxy '' {url}") for url in urls),
            *(call("Fetch", url=url) for url in urls),
        )
        user.cake("Fetch both.")
    assert ["hello" in result for result in model.results] == [True, False, True, False]
    assert model.judged[2]["command"] == f"Fetch {urls[0]}"
    assert model.judged[2]["hosts"] == ["127.0.0.1"] and not unlisted.seen
    (session,) = (user.data / "sessions").rglob("*.jsonl")
    records = map(json.loads, session.read_text().splitlines())
    attempts = [(each["port"], each["allowed"]) for each in records if "port" in each]
    assert attempts == [(site.port, True), (unlisted.port, False)] * 2
