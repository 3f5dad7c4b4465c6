"""Package settings apply inside, without credentials or programs."""

import pytest

from cake.core.sandbox.toolchains.package_settings import PackageSettings
from cake.core.sandbox.toolchains.places import Places
from cake.core.sandbox.toolchains.registries import Registry, without_credentials
from tests.support.sandbox import write
from tests.support.tools import program

FILES = {
    ".config/pip/pip.conf": """[global]
index_url = https://me:hunter2@pip.example/simple
extra-index-url =
    https://a.example/simple?token=hunter2
    https://b.example/simple
keyring-provider = planted
""",
    ".config/uv/uv.toml": """keyring-provider = "planted"
[[index]]
url = "https://me:hunter2@uv.example/simple"
default = true
""",
    ".npmrc": """registry = https://npm.example/ ; ours
@corp:registry=https://corp.example/npm/
//corp.example/npm/:_authToken=hunter2
script-shell=planted
""",
    ".config/pnpm/rc": "registry=https://pnpm.example/\n_auth=hunter2\npnpmfile=planted\n",
    ".yarnrc": 'registry "https://yarn.example"\nyarn-path "planted"\n',
    ".yarnrc.yml": """yarnPath: planted
npmScopes:
  corp:
    npmRegistryServer: https://berry.example
    npmAuthToken: hunter2
""",
    ".cargo/config.toml": """[build]
rustc-wrapper = "planted"
[registries.corp]
index = "sparse+https://cargo.example/"
credential-provider = "planted"
""",
    ".cargo/credentials.toml": '[registries.corp]\ntoken = "hunter2"\n',
    ".config/go/env": """GOPROXY=https://me:hunter2@go.example,direct
GOFLAGS=-mod=mod -toolexec=planted
GOAUTH=planted
""",
    ".m2/settings.xml": """<?xml version="1.0" encoding="UTF-8"?>
<settings xmlns="urn:settings">
<servers><server><id>m</id><username>me</username><password>hunter2</password></server></servers>
<mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://maven.example/</url></mirror></mirrors>
<profiles><profile><id>p</id><properties><key>hunter2</key></properties></profile></profiles>
</settings>""",
}


def read(user, repo):
    return PackageSettings(Places(user.home, [repo]), repo)


@pytest.fixture
def saved(user):
    for name, text in FILES.items():
        write(user.home / name, text)


async def test_registries_arrive_and_nothing_else(current_box, saved, monkeypatch):
    monkeypatch.setenv("UV_INDEX", "corp=https://me:hunter2@variable.example/simple")
    monkeypatch.setenv("CARGO_REGISTRIES_CORP_TOKEN", "hunter2")
    monkeypatch.setenv("npm_config_script_shell", "planted")
    seen = await current_box.ok(f"env; cd; cat {' '.join(FILES)} 2>&1 || true")
    for host in [
        "pip",
        "a",
        "b",
        "uv",
        "npm",
        "corp",
        "pnpm",
        "yarn",
        "berry",
        "cargo",
        "go",
        "maven",
        "variable",
    ]:
        assert f"https://{host}.example" in seen
    assert "hunter2" not in seen and "planted" not in seen


async def test_the_real_programs_read_the_copies(native, saved):
    script = f"{program('npm')} config get @corp:registry; {program('go')} env GOPROXY GOFLAGS"
    assert (
        await native.ok(script)
        == "https://corp.example/npm/\nhttps://go.example,direct\n-mod=mod\n"
    )


def test_files_as_people_save_them_give_the_same_copies(user, repo, saved):
    clean = read(user, repo).files
    for name, text in FILES.items():
        (user.home / name).write_bytes(("\ufeff" + text.replace("\n", " \r\n")).encode())
    assert read(user, repo).files == clean and len(clean) == len(FILES) - 1


def test_credentials_stay_available_outside(user, repo, saved):
    found = read(user, repo).registries
    basic = "Basic bWU6aHVudGVyMg=="
    assert {each for each in found if each.authorization} == {
        Registry("pip", "https://pip.example/simple", basic),
        Registry("uv", "https://uv.example/simple", basic),
        Registry("npm", "https://corp.example/npm/", "Bearer hunter2"),
        Registry("yarn", "https://berry.example", "Bearer hunter2"),
        Registry("cargo", "https://cargo.example/", "hunter2"),
        Registry("go", "https://go.example", basic),
        Registry("maven", "https://maven.example/", basic),
    }
    assert Registry("npm", "https://npm.example/") in found and "hunter2" not in repr(found)


@pytest.mark.parametrize("login", ["t", "me:p@ss", "me:a,b|c", "me:a/b#c?d", "me%40a.example:p"])
def test_any_login_leaves_a_url(login):
    text = f"https://{login}@a.example/x,https://b.example/@scope/|direct"
    assert without_credentials(text) == "https://a.example/x,https://b.example/@scope/|direct"


def test_a_broken_file_is_named_and_costs_only_itself(user, repo, saved, caplog):
    broken = write(user.home / ".config/uv/uv.toml", "[[index")
    files = read(user, repo).files
    assert ".npmrc" in files and ".config/uv/uv.toml" not in files and str(broken) in caplog.text


def test_a_file_that_a_command_can_write_is_not_read(user, repo):
    (user.home / ".npmrc").symlink_to(write(repo / "npmrc", "registry=https://planted.example"))
    assert read(user, repo).registries == []


async def test_a_named_certificate_is_readable_and_a_key_is_not(current_box, user):
    bundle = write(user.home / "certs/ca.pem", "-----BEGIN CERTIFICATE-----\n")
    key = write(user.home / "certs/both.pem", "BEGIN CERTIFICATE\nBEGIN PRIVATE KEY\n")
    write(user.home / ".npmrc", f"cafile={bundle}\n")
    write(user.home / ".config/pip/pip.conf", f"[global]\ncert = {key}\n")
    await current_box.ok(f"grep -q {bundle} ~/.npmrc; cat {bundle}")
    await current_box.fails(f"cat {key}")


def test_variables_in_a_file_bring_urls_and_no_tokens(user, repo, monkeypatch):
    monkeypatch.setenv("WHOLE", "https://me:hunter2@a.example/")
    monkeypatch.setenv("PART", "hunter2")
    write(user.home / ".npmrc", "registry=${WHOLE}\n@b:registry=https://b.example/${PART}/\n")
    assert read(user, repo).files == {".npmrc": "registry=https://a.example/\n"}


def test_a_go_proxy_without_a_scheme_loses_its_login(user, repo):
    write(
        user.home / ".config/go/env", "GOPROXY=me:hunter2@a.example/go|me:hunter2@b.example,off\n"
    )
    copied = read(user, repo).files[".config/go/env"]
    assert copied == "GOPROXY=https://a.example/go|https://b.example,off\n"


async def test_a_maven_installation_keeps_its_mirror_and_lends_its_password(native, user, repo):
    conf = user.home / ".sdkman/candidates/maven"
    others = "<server><id>e</id><password>${env.E}</password></server><!-- hunter2 --></servers>"
    secret = write(
        conf / "3/conf/settings.xml", FILES[".m2/settings.xml"].replace("key>", "a.token>")
    )
    write(secret, secret.read_text().replace("</servers>", others))
    plain = write(
        conf / "4/conf/settings.xml", "<settings><!-- <password>a</password> --></settings>"
    )
    seen = await native.ok(f"cat {secret}")
    assert "hunter2" not in seen and "https://maven.example/" in seen and "${env.E}" in seen
    assert await native.ok(f"cat {plain}") == plain.read_text()
    done = await native.run(f"{program('mvn')} -gs {secret} -Dmaven.repo.local=got -o validate")
    assert b"no POM" in done.output
    lent = Registry("maven", "https://maven.example/", "Basic bWU6aHVudGVyMg==")
    assert lent in read(user, repo).registries
    await native.open(read_only=[secret])
    assert "hunter2" in await native.ok(f"cat {secret}")
