import shutil
import subprocess

import pytest

from tests.support.internet import Internet, Site
from tests.support.user import require


@pytest.fixture(autouse=True)
def internet(monkeypatch):
    return Internet(monkeypatch)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    require(shutil.which("openssl"), "openssl")
    folder = tmp_path_factory.mktemp("certificates")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=site -keyout site.key -out site.pem -CA ca.pem -CAkey ca.key"
        " -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:docs.test,DNS:index.test",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def site():
    with Site() as server:
        yield server


@pytest.fixture
def secure_site(certificates, monkeypatch):
    for name in (
        "SSL_CERT_FILE",
        "CURL_CA_BUNDLE",
        "REQUESTS_CA_BUNDLE",
        "PIP_CERT",
        "GIT_SSL_CAINFO",
    ):
        monkeypatch.setenv(name, str(certificates / "ca.pem"))
    with Site(certificates) as server:
        yield server


@pytest.fixture
def company_proxy(monkeypatch):
    with Site() as server:
        for name in ("HTTPS_PROXY", "http_proxy"):
            monkeypatch.setenv(name, f"http://ada:p%40ss@127.0.0.1:{server.port}")
        yield server
