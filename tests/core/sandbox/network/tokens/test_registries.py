"""Logins from the user's package settings: they install, and cannot publish."""

import base64
import json
import os
from urllib.parse import quote

import pytest

from cake.config.settings import CredentialSettings
from cake.core.sandbox.network.tokens.loans import login_for, registry_loans
from cake.core.sandbox.toolchains.path_tokens import without_path_tokens
from cake.core.sandbox.toolchains.registries import Registry
from tests.core.sandbox.network.test_clients import publish_tarball, publish_wheel
from tests.support.sandbox import write
from tests.support.tokens import TOKEN
from tests.support.tools import program

HOSTS = ["index.test"]
QUIET = "--no-update-notifier --fetch-retries 0"


@pytest.fixture(autouse=True)
def no_other_registry(monkeypatch):
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "UV_", "NPM_CONFIG_", "CARGO_REG")):
            monkeypatch.delenv(name)


@pytest.fixture
def url(service):
    return f"https://index.test:{service.port}"


def log_in(user, url, login=f"_authToken={TOKEN}"):
    write(user.home / ".npmrc", f"registry={url}/\n{url.partition(':')[2]}/:{login}\n")


async def test_npm_installs_and_cannot_publish(native, service, url, user, repo, certificates):
    publish_tarball(service, url, user)
    log_in(user, url, f"_authToken={TOKEN}\ncafile={certificates}/ca.pem")
    write(repo / "package.json", json.dumps({"name": "mine", "version": "1.0.0"}))
    npm = program("npm")
    seen = await native.ok(f"{npm} install {QUIET} crumb; cat ~/.npmrc; env", hosts=HOSTS)
    assert (repo / "node_modules/crumb/index.js").read_text() == "arrived" and TOKEN not in seen
    done = await native.run(f"{npm} publish {QUIET}", hosts=HOSTS)
    assert done.exit_code and "PUT" in done.notes[0] and "[[credentials]]" in done.notes[0]
    assert {line.split()[0] for line in service.with_token} == {"GET"}


async def test_uv_installs_with_the_login_in_its_index_url(native, service, url, user, repo):
    publish_wheel(service, url, user)
    index = url.replace("//", f"//me:{quote(TOKEN, safe='')}@")
    write(user.home / ".config/uv/uv.toml", f'index-url = "{index}"\n')
    await native.ok(f"{program('uv')} pip install -p python3 --target got crumb", hosts=HOSTS)
    assert (repo / "got/crumb.py").read_text() == "arrived"


async def test_nothing_but_a_plain_read_in_the_registry_gets_the_login(both, service, url, user):
    log_in(user, f"{url}/npm")
    service.page("/npm/read", set_cookie="session=open")
    attempts = [
        *(f"-X {method} {url}/npm/a" for method in ("PUT", "POST", "DELETE", "TRACE", "get")),
        *(
            f"-H '{name}: PUT' {url}/npm/a"
            for name in ("X-HTTP-Method-Override", "X_Method_Override", "x-http-method")
        ),
        f"'{url}/npm/a?x=1&%5Fmethod=PUT'",
        f"-X GET -d _method=PUT {url}/npm/a",
        f"-H 'Host: docs.test' {url}/npm/a",
        f"-H 'Authorization: Bearer own' {url}/npm/a",
        *(f"{url}/{path}" for path in ("api", "npm2/a", "npm/../api", "npm/%2e%2e/api")),
        f"{url}/npm/read",
        f"-I {url}/npm/read",
        f"{url}/files/a/-/a-1.tgz",
    ]
    done = await both.run("; ".join(f"curl -s --path-as-is {a}" for a in attempts), hosts=HOSTS)
    assert service.with_token == ["GET /npm/read", "HEAD /npm/read", "GET /files/a/-/a-1.tgz"]
    assert "only for plain GET and HEAD" in done.notes[0]
    assert b"200 OK" in done.output and b"session=open" not in done.output
    done = await both.run(f"curl -s {url}/api", hosts=HOSTS)
    assert f"only under {url}/npm/" in done.notes[0]


async def test_a_password_is_masked_in_each_form(native, service, url, user):
    place, password = url.partition(":")[2], base64.b64encode(TOKEN.encode()).decode()
    log_in(user, url, f"username=me\n{place}/:_password={password}")
    service.page("/auth", f"{TOKEN} {password} {quote(TOKEN, safe='')}")
    seen = await native.ok(f"curl -s {url}/auth; echo; curl -s {url}/echo/gzip", hosts=HOSTS)
    forms, echo = seen.splitlines()
    assert forms.count("cake-lent-registry-placeholder") == 3
    assert json.loads(echo)[0] == "Basic cake-lent-registry-placeholder"


async def test_the_same_token_in_credentials_may_publish(native, service, url, user, monkeypatch):
    monkeypatch.setenv("NPM_TOKEN", TOKEN)
    log_in(user, url, "_authToken=${NPM_TOKEN}")
    await native.open(credentials=[CredentialSettings(env="NPM_TOKEN", hosts=HOSTS)])
    header = "Authorization: Bearer $(sed -n s/.*_authToken=//p ~/.npmrc)"
    await native.ok(f'curl -fs -X PUT -H "{header}" {url}/mine', hosts=HOSTS)
    assert service.with_token == ["PUT /mine"]


async def test_a_hidden_or_removed_file_lends_nothing(native, service, url, user):
    file = write(user.home / ".npmrc", f"{url.partition(':')[2]}/:_authToken={TOKEN}\n")
    script = f"curl -s {url}; cat ~/.npmrc 2>/dev/null || true"
    assert (await native.ok(script, hosts=HOSTS)).startswith("hello//index.test")
    await native.open(hide=["~/.npmrc"])
    assert (await native.ok(script, hosts=HOSTS)).startswith("who?")
    file.unlink()
    await native.open()
    assert await native.ok(script, hosts=HOSTS) == "who?"


async def test_a_registry_on_plain_http_elsewhere_is_told_why(native, serve, user):
    plain = serve(tls=False)
    log_in(user, url := f"http://index.test:{plain.port}")
    done = await native.run(f"curl -s {url}", hosts=HOSTS)
    assert done.output == b"who?" and "plain HTTP" in done.notes[0]


IN_PATH, WHEEL_FILE = "q7Zk2LmP9xRt4VbN", "crumb-1.0-py3-none-any.whl"


async def test_pip_installs_with_a_token_in_its_path(native, secure_site, user, repo, certificates):
    url = f"https://index.test:{secure_site.port}/{IN_PATH}"
    publish_wheel(secure_site, url, user)
    secure_site.page(f"/{IN_PATH}/{WHEEL_FILE}", secure_site.pages[f"/{WHEEL_FILE}"][2])
    link = f'<a href="{url}/{WHEEL_FILE}">a</a>'
    secure_site.page(f"/{IN_PATH}/simple/crumb/", link, content_type="text/html")
    settings = f"[global]\nindex-url = {url}/simple\ncert = {certificates}/ca.pem\n"
    write(user.home / ".config/pip/pip.conf", settings)
    install = f"{program('pip')} install --disable-pip-version-check --target got crumb"
    seen = await native.ok(f"{install}; cat ~/.config/pip/pip.conf", hosts=HOSTS)
    assert (repo / "got/crumb.py").read_text() == "arrived" and IN_PATH not in seen

    secure_site.seen.clear()
    start, inside = without_path_tokens("pip", url).rsplit("/", 1)
    attempts = [f"-d a {start}/{inside}/", f"{start}/search/{inside}", f"{start}/{inside}/../a"]
    await native.ok("; ".join(f"curl -s --path-as-is {a}" for a in attempts), hosts=HOSTS)
    assert len(secure_site.seen) == 3 and IN_PATH not in str([p for p, _ in secure_site.seen])


@pytest.mark.parametrize(
    ("tool", "path", "is_token"),
    [
        ("go", f"{IN_PATH}/team/go", True),
        ("maven", "F/feed/auth/aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee/maven", True),
        ("pip", "0123456789abcdef0123456789abcdef", True),
        ("pip", "artifactory/python-release-local-2024/simple", False),
        ("maven", "repository/MyCompanyReleases2024", False),
        ("pip", "org/_packaging/1a2b3c4d-5e6f-7a8b-9c0d-1e2f3a4b5c6d/pypi/simple", False),
        ("uv", f"{IN_PATH}/simple", False),
    ],
)
def test_what_is_taken_for_a_token_in_a_path(tool, path, is_token):
    url = f"https://index.test/{path}"
    assert (without_path_tokens(tool, url) != url) == is_token


WHEEL, FORGE = "a-1.0-py3-none-any.whl", "/api/v4/projects/7/packages"


def is_lent(tool, index, target):
    loans = registry_loans([Registry(tool, f"https://index.test{index}", "Bearer x")])
    return login_for(loans, target) is not None


@pytest.mark.parametrize(
    ("tool", "index", "target"),
    [
        ("pip", "/me/dev/+simple/", f"/root/pypi/+f/1ab/2cd/{WHEEL}"),
        ("pip", "/artifactory/api/pypi/r/simple", "/artifactory/api/pypi/r/a/1.0/a-1.0.tar.gz"),
        ("uv", "/repository/r/simple", f"/repository/r/packages/a/1.0/{WHEEL}.metadata"),
        ("uv", "/api/v4/projects/g%2Fp/packages/pypi/simple", f"{FORGE}/pypi/files/9f/{WHEEL}"),
        ("pip", "/o/p/_packaging/f/pypi/simple/", "/o/1f/_packaging/2e/pypi/download/a/1/a-1.zip"),
        ("pip", "/pypi/r/simple/", f"/pypi/r/simple/a/1.0/{WHEEL}?signed=1"),
        ("pip", "/simple", "/files/a-1.0%2Bcpu-py3-none-any.whl"),
        ("cargo", "/api/cargo/r/index/", "/api/cargo/r/v1/crates/a/1.0.0-rc.1/download"),
        ("cargo", "/o/r/index/", "/o/r/a-1.0.0.crate"),
        ("npm", "/api/v4/packages/npm/", f"{FORGE}/npm/@s/a/-/@s/a-1.0.0.tgz"),
    ],
)
def test_downloads_beside_an_index_get_its_login(tool, index, target):
    assert is_lent(tool, index, target)


@pytest.mark.parametrize("tool", ["pip", "uv", "cargo", "npm"])
def test_the_rest_of_a_forge_does_not(tool):
    targets = [
        "/api/v4/projects/7/variables",
        "/g/p.git/info/refs?service=git-upload-pack",
        "/g/p.git/objects/info/packs",
        *(f"/g/p/-/archive/main/p-1.{end}" for end in ("tgz", "tar.gz", "zip")),
        "/g/p/get/p-1.zip",
        "/api/v4/projects/7/repository/archive.tar.gz",
        *(f"/api/v4/user{mark}/pypi/{WHEEL}" for mark in (";", "#", "?", "%3F")),
        f"{FORGE}/pypi/../../../../{WHEEL}",
    ]
    assert not [each for each in targets if is_lent(tool, f"{FORGE}/pypi/simple", each)]
