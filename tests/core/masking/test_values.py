"""Which values are masked, and properties of masking for random files, chunks and pages."""

import asyncio
import base64
import io
import json
import shlex
from contextlib import suppress
from urllib.parse import quote

import pytest
from dotenv import dotenv_values
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cake.config.settings import Limits
from cake.core.masking.placeholders import PLACEHOLDER
from cake.core.masking.secrets import ProjectSecrets
from cake.core.masking.values import secrets_in
from cake.core.secrets.mask import Masker
from cake.errors import ToolError
from cake.tools.files import Read, Replacement, edit_masked
from cake.tools.seen import SeenContent

pytestmark = pytest.mark.usefixtures("user")
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def knowing(data, name=".env"):
    secrets = ProjectSecrets()
    secrets.learn({name: secrets_in(name, data)}, data)
    return secrets


@pytest.mark.parametrize(
    "line",
    [
        "PORT=8080",
        "USE_AUTH=true",
        "HOST=localhost",
        "NODE_ENV=production",
        "REGION=us-east-1",
        "MODEL=gpt-4o-mini",
        "BIND=127.0.0.1:5432",
        'TITLE="My Shop"',
        "MAIL=ada@shop.example",
        "API=https://api.shop.example:8443/v1?lang=en",
        "TOKEN_TTL=3600",
        "TOKEN_HEADER=X-Auth",
        "TLS_KEY=./certs/server.key",
        "API_KEY=${OTHER_KEY}",
        "API_KEY=",
        "DB=postgres://app:${PASS}@db/app",
        "export TOKEN=$(pass show api/token2)",
        "# Note: ask Ada for the key",
    ],
)
def test_harmless_values_stay_visible(line):
    assert knowing(line.encode()).masker.mask_text(line) == line


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        (".env", "ANY={}", "a8f3k29dk3ls02mf"),
        (".env", "DB_PASSWORD={}", "hunter2"),
        (".env", "PASSWORD_ADMIN={}", "hunter2"),
        (".env", "HEADER=Bearer {}", "a8f3k29dk3ls02mf"),
        (".env", "DB=Server=db;Password={};Pooling=true", "a8f3k29dk3ls02mf"),
        (".env", """ACCOUNT='{{"private_key":"{}"}}'""", "a8f3k29dk3ls02mf"),
        (".env", "JWT_SECRET='{}'", "correct horse battery"),
        (".env", "# OLD_KEY={} # rotated", "sk-9fK2mQ8xL1"),
        (".env", 'API_KEY="{}\nB=1', "sk-9fK2mQ8xL1"),
        (".env", "R=redis://:{}@cache:6379/0", "p@ss/w0rd!"),
        (".env", "DSN=https://{}@errors.example/1", "9f8e7d6c5b4a39281706"),
        (".env", "HOOK=https://chat.example/services/{}", "Xk29fj3Lq8wZ0pL4mN7vB1cR"),
        (".env", "DB=jdbc:mysql://db/app?user=a&password={}&x=1", "Xk29fj3Lq8"),
        (".env", 'K="-----BEGIN PRIVATE KEY-----\\n{}\\n-----END PRIVATE KEY-----"', "MIIEv9QxBA"),
        ("master.key", "{}\n", "9f8e7d6c5b4a39281706f5e4d3c2b1a0"),
        (".pypirc", "[pypi]\nusername = __token__\npassword = {}\n", "pypi-AgEIc3lw"),
        ("client.json", '{{"web": {{"client_secret": "{}"}}}}', "GOC-9fK2mQ8xL1"),
    ],
)
def test_secrets_are_masked_wherever_they_stand(name, text, value):
    masker = knowing((text := text.format(value)).encode(), name).masker
    assert value not in masker.mask_text(text)
    assert PLACEHOLDER.fullmatch(masker.mask_text(value))


@pytest.mark.parametrize("name", ["bo", "ada", "root"])
@pytest.mark.parametrize("password", ["Decoy-7hq2Lw", "Decoy-7hq2Lw9", "Decoy-7hq2Lw9x"])
def test_a_password_is_masked_in_an_http_login(name, password):
    login = base64.b64encode(f"{name}:{password}".encode()).decode()
    masked = knowing(f"PASSWORD={password}".encode()).masker.mask_text(login)
    before, after = PLACEHOLDER.sub("*", masked).split("*")
    assert len(before) <= len(name) + 3 and len(after.rstrip("=")) <= 1


def test_a_weak_password_is_masked_only_beside_its_name():
    text = "DB_PASSWORD=postgres\nURL=postgres://app:postgres@db/app\npostgres is up"
    masked = PLACEHOLDER.sub("*", knowing(text.encode()).masker.mask_text(text))
    assert masked == "DB_PASSWORD=*\nURL=postgres://app:*@db/app\npostgres is up"


def test_a_rewrite_may_not_drop_quotes_that_a_value_needs():
    secrets = knowing(data := b"TOKEN='Qx81 #kq2Zt'\n")
    with pytest.raises(ToolError, match="keep its quotes"):
        secrets.restore(".env", data, secrets.masker.mask(data).replace(b"'", b""))


CORE = st.from_regex(r"Zq[0-9]X[A-Za-z0-9]{3,20}", fullmatch=True)
"""Every line of every value starts with one, and nothing else holds a `Zq`."""
LINE = st.builds("{}{}7w".format, CORE, st.text(" #'\"\\$=/%&é", max_size=4))


@st.composite
def dotenv_files(draw):
    lines = []
    for number in range(draw(st.integers(1, 5))):
        value = "\n".join(draw(st.lists(LINE, min_size=1, max_size=3)))
        escaped = value.replace("\\", "\\\\")
        double = '"' + escaped.replace('"', '\\"') + '"'
        forms = [draw(CORE), "'" + escaped.replace("'", "\\'") + "'", double]
        written = draw(st.sampled_from([*forms, double.replace("\n", "\\n")]))
        start, end = draw(st.sampled_from([("", ""), ("export ", " # note"), ("  ", " ")]))
        lines += [f"{start}V{number}_KEY={written}{end}", f"PORT{number}=80"]
    text = draw(st.sampled_from(["", "\ufeff"])) + "\n".join(lines) + "\n"
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))).encode()


def parsed(data):
    return dotenv_values(stream=io.StringIO(data.decode("utf-8-sig")), interpolate=False)


def in_chunks(masker, data, sizes):
    stream, masked = masker.stream(), b""
    for size in sizes:
        masked, data = masked + stream.feed(data[:size]), data[size:]
    return masked + stream.feed(data) + stream.flush()


@seeded
@given(dotenv_files(), st.lists(st.integers(0, 40)), st.integers(1, 9), st.integers(1, 4))
def test_no_value_leaves_however_output_is_cut(data, sizes, first, count):
    masker, values = knowing(data).masker, list(parsed(data).values())
    printed = [*values, *map(json.dumps, values), *map(repr, values), *map(quote, values)]
    output = data + "\n".join([*printed, *map(shlex.quote, values)]).encode()
    whole = masker.mask(output)
    assert in_chunks(masker, output, sizes) == whole == masker.mask(whole)
    assert b"Zq" not in whole and b"7w" not in whole and b"PORT0=80" in whole
    cut = sum(sizes) % len(output)
    assert b"Zq" not in masker.mask_start(output[:cut]) + masker.mask(output, cut)
    read = Read(None, Limits(), SeenContent())
    page, total = asyncio.run(read.window(".env", data, first, count, masker))
    assert b"Zq" not in b"".join(page) and total == data.count(b"\n")


@seeded
@given(dotenv_files(), st.data())
def test_an_edit_changes_no_value_that_it_did_not_name(data, choices):
    secrets, before = knowing(data), parsed(data)
    shown = secrets.masker.mask(data)
    assert secrets.restore(".env", data, shown) == data
    port = Replacement(old_text="PORT0=80", new_text="PORT0=81")
    assert parsed(edit_masked(".env", data, [port], secrets)) == before | {"PORT0": "81"}
    # A guess at a part of a value matches nothing, and a part of a placeholder is refused.
    found = PLACEHOLDER.search(shown.decode())[0]
    text = choices.draw(st.sampled_from([before["V0_KEY"][:5], found[:-1], found[8:]]))
    with suppress(ToolError):
        edit_masked(".env", data, [Replacement(old_text=text, new_text="x")], secrets)
        pytest.fail(f"{text} was replaced")


@seeded
@given(
    st.lists(st.text("ab", min_size=1, max_size=9), min_size=1, max_size=4),
    st.text("abc", max_size=40),
    st.lists(st.integers(0, 6)),
)
def test_overlapping_secrets_stream_like_whole_ones(secrets, text, sizes):
    masker = Masker({secret.encode(): b"<%d>" % n for n, secret in enumerate(secrets)})
    masked = masker.mask(text.encode())
    assert in_chunks(masker, text.encode(), sizes) == masked
    assert not any(secret.encode() in masked for secret in secrets)
