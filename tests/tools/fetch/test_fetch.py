import gzip
import socket
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.config.project import Project
from cake.config.settings import Settings, UrlPolicy
from cake.core.gate.tool import CallContext
from cake.core.masking.secrets import ProjectSecrets
from cake.core.masking.values import Secret
from cake.errors import SetupError, ToolError
from cake.tools.builtin import builtin_tools
from cake.tools.fetch import Fetch, denial, host_of, parse_url
from cake.tools.html_text import html_to_text
from tests.support.internet import PUBLIC


async def fetch(url, *, granted=True, record=None, **values):
    tool = Fetch(Settings(**values), ([] if record is None else record).append)
    args = tool.parse({"url": url})
    return await tool.run(
        args, CallContext("1", tool.to_judge(args).hosts if granted else (), print)
    )


@pytest.fixture
def docs(site):
    return f"http://docs.test:{site.port}"


@pytest.fixture(autouse=True)
def trust_the_test_authority(monkeypatch, certificates):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))


async def test_a_secret_is_masked_before_the_page_is_cut(user, internet, site, docs, monkeypatch):
    monkeypatch.setattr("cake.tools.fetch.MAX_BODY_BYTES", 20)
    site.page("/", "Xk29fj3Lq8wZ Xk29fj3Lq8wZ")
    secrets, tool = ProjectSecrets(), Fetch(Settings(), print)
    secrets.learn({".env": [Secret("TOKEN", "Xk29fj3Lq8wZ")]}, b"")
    call = CallContext("1", ("docs.test",), print, secrets=secrets)
    text = (await tool.run(tool.parse({"url": docs}), call)).text
    assert text.startswith("[secret:TOKEN:") and "Xk" not in text


def test_the_judge_sees_the_url_as_it_is_sent():
    tool = Fetch(Settings(), print)
    judged = tool.to_judge(tool.parse({"url": " HTTPS://Bücher.Test.:443/a/../b c?q#part "}))
    assert judged.command == "Fetch 'https://xn--bcher-kva.test/b%20c?q'"
    assert judged.hosts == ("xn--bcher-kva.test",)


@pytest.mark.parametrize(
    "url",
    [
        "file:///x",
        "docs.test",
        "http://",
        "http://a.test@b.test",
        "http://a.test:0",
        "http://a\n.b",
    ],
)
def test_only_plain_web_addresses(url):
    with pytest.raises(ToolError, match="not an http"):
        Fetch(Settings(), print).parse({"url": url})


@settings(max_examples=300)
@given(st.text("a1x.:/[]@%?#\\ é\0-", max_size=14))
def test_parsing_a_url_twice_changes_nothing(text):
    with suppress(ToolError):
        url = parse_url(f"http://{text}")
        assert host_of(parse_url(str(url))) == host_of(url)


def test_absent_without_a_network(tmp_path):
    values = Settings(sandbox={"network": "none"})
    tools = builtin_tools(None, Project(tmp_path, tmp_path), values, None, print)
    assert "Fetch" not in [tool.name for tool in tools]


async def test_https_goes_to_the_checked_address_and_verifies_the_name(secure_site, internet):
    internet.names["docs.test"] = ["11.0.0.1", PUBLIC]
    internet.dead.add("11.0.0.1")
    assert (await fetch(f"https://docs.test:{secure_site.port}")).text == "hello"
    assert internet.looked_up == ["docs.test"] and internet.dialled[-1] == PUBLIC
    assert secure_site.seen[0][1]["host"] == f"docs.test:{secure_site.port}"
    with pytest.raises(ToolError, match="CERTIFICATE_VERIFY_FAILED"):
        await fetch(f"https://other.test:{secure_site.port}")


async def test_the_model_is_pointed_to_curl_for_its_own_server(site, docs):
    refused = await fetch(f"http://127.0.0.1:{site.port}/")
    assert refused.is_error and "use curl in Bash" in refused.text and not site.seen
    assert "curl" not in (await fetch(docs, granted=False)).text


async def test_the_same_rules_as_a_command(site, docs, internet):
    assert (await fetch(docs, granted=False)).refused_hosts == ["docs.test"]
    assert "deny_hosts" in (await fetch(docs, sandbox={"deny_hosts": ["docs.test"]})).text
    internet.names["docs.test"] = ["127.0.0.1"]
    refused = await fetch(docs, url_policy={"allow_override": ["preset:loopback"]})
    assert refused.is_error and "loopback address" in refused.text and not site.seen
    listed = {"allow_hosts": [f"127.0.0.1:{site.port}"]}
    assert (await fetch(docs, sandbox=listed)).text == "hello"
    narrowed = await fetch(docs, sandbox=listed, url_policy={"deny": ["preset:loopback"]})
    assert "[url_policy] deny has 'preset:loopback'" in narrowed.text


async def test_a_redirect_to_another_port_is_not_covered(site, docs, secure_site):
    site.page("/away", status=302, location=f"https://docs.test:{secure_site.port}/")
    refused = await fetch(f"{docs}/away")
    assert refused.refused_hosts == [f"docs.test:{secure_site.port}"] and not secure_site.seen


async def test_each_redirect_is_checked(site, docs):
    other, record = f"http://other.test:{site.port}/", []
    for path, target in {
        "/near": "/",
        "/far": other,
        "/loop": "/loop",
        "/file": "file:///x",
    }.items():
        site.page(path, status=302, location=target)
    assert (await fetch(f"{docs}/near")).text == f"[HTTP 200 from {docs}/]\nhello"
    far = await fetch(f"{docs}/far", record=record)
    assert far.is_error and other in far.text and "Fetch that URL to ask" in far.text
    assert [(each.host, each.allowed) for each in record] == [
        ("docs.test", True),
        ("other.test", False),
    ]
    policy = {"default": "deny", "allow": [f"{docs}/near"]}
    assert 'default is "deny"' in (await fetch(f"{docs}/near", url_policy=policy)).text
    for path, cause in (("/loop", "more than 10 times"), ("/file", "not an http")):
        with pytest.raises(ToolError, match=cause):
            await fetch(docs + path)


async def test_through_the_users_proxy(secure_site, company_proxy):
    assert (await fetch(f"https://docs.test:{secure_site.port}")).text == "hello"
    assert company_proxy.seen[0][1]["proxy-authorization"]
    assert "proxy-authorization" not in secure_site.seen[0][1]


async def test_bodies(site, docs):
    site.page("/latin", b"caf\xe9\r\n\x1b", content_type="text/plain; charset=iso-8859-1")
    assert (await fetch(f"{docs}/latin")).text == "café\n\\x1b"
    site.page("/page", gzip.compress(b"<h1>Hi"), content_type="text/html", content_encoding="gzip")
    assert (await fetch(f"{docs}/page")).text == "# Hi"
    missing = await fetch(f"{docs}/missing")
    assert missing.is_error and missing.text.startswith("[HTTP 404")
    # Reading either of these to its end would fail.
    site.page("/large", b"x" * (9 << 20), content_length=1 << 40)
    site.page("/packed", gzip.compress(b"x" * (9 << 20))[:-8] + bytes(8), content_encoding="gzip")
    for path in ("/large", "/packed"):
        text = (await fetch(docs + path)).text
        assert text.count("x") == 5 << 20 and text.endswith("5 MiB were read.]")
    site.page("/image", b"\x89PNG\0", content_type="image/png")
    site.page("/odd", b"x", content_type="text/plain; charset=hex")
    site.page("/broken", b"plain", content_encoding="gzip")
    for path, cause in (
        ("/image", "image/png, not text"),
        ("/odd", "charset"),
        ("/broken", "header"),
    ):
        with pytest.raises(ToolError, match=cause):
            await fetch(docs + path)


async def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr("cake.tools.fetch.MAX_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ToolError, match="finish"):
        await fetch(f"http://docs.test:{silent.getsockname()[1]}")


def test_html_becomes_readable_text():
    html = """<title>T</title><style>p{}</style><script>if (a<b) x()</script><h2>Use</h2>
        <p>Call <b>it</b>,   see <a href="../api">the&nbsp;API</a>.<ul><li><p>one<li>two</ul>
        <pre>if a:\n    <i>b</i> &lt; c</pre><table><tr><th>k<th>v<tr><td>1<td>2</table>"""
    assert html_to_text(html, "https://docs.test/a/b") == (
        "T\n\n## Use\n\nCall it, see the API <https://docs.test/api>.\n\n- one\n- two\n\n"
        "```\nif a:\n    b < c\n```\n\nk | v\n1 | 2"
    )


TAGS = [
    "<pre>",
    "</pre>",
    "<a href='//['>",
    "<a href>",
    "</a>",
    "<![x",
    "<svg>",
    "<",
    ">",
    "&#",
    "x",
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TAGS)))
def test_broken_html_keeps_what_came_before(tags):
    assert html_to_text("start<br>" + "".join(tags), "http://docs.test").startswith("start")


@pytest.mark.parametrize(
    ("policy", "origin", "path", "allowed"),
    [
        ({}, "https://a.test:443", "/", True),
        ({"deny": ["*"], "allow": ["*"]}, "https://a.test:443", "/", False),
        ({"deny": ["*"], "allow_override": ["*"]}, "https://a.test:443", "/", True),
        ({"deny_override": ["*"], "allow_override": ["*"]}, "https://a.test:443", "/", False),
        ({"deny": ["a.test"]}, "http://a.test:80", "/x", False),
        ({"deny": [" https://A.test/* "]}, "https://a.test:8443", "/x", False),
        ({"deny": ["*secret*"]}, "https://a.test:443", "/?q=%73ecret", False),
        ({"deny": ["https://a.test/admin/*"]}, "https://a.test:443", "//%61dmin/", False),
        ({"deny": [r"*/a\*[1]"]}, "https://a.test:443", "/a*[1]", False),
        ({"deny": [r"*/a\*[1]"]}, "https://a.test:443", "/ab[1]", True),
    ],
)
def test_policy_order_and_globs(policy, origin, path, allowed):
    assert (denial(UrlPolicy(**policy), origin, path, "public") is None) == allowed


@pytest.mark.parametrize(
    ("origin", "path", "allowed"),
    [
        ("https://x.a.test:443", "/v1/a/b?c", True),
        ("https://x.a.test:8443", "/v1/a", False),
        ("http://x.a.test:80", "/v1/a", False),
        ("https://b.test:443", "/.a.test/v1/a", False),
        ("https://x.a.test:443", "/v1/%2e%2e/admin", False),
    ],
)
def test_an_allow_rule_opens_no_more_than_it_says(origin, path, allowed):
    policy = UrlPolicy(default="deny", allow=["https://*.a.test/v?/*"])
    assert (denial(policy, origin, path, "public") is None) == allowed


async def test_a_url_that_the_policy_forbids_is_not_looked_up(docs, internet):
    assert (await fetch(docs, url_policy={"default": "deny"})).is_error
    assert internet.looked_up == []


def test_an_unknown_preset_stops_the_start():
    with pytest.raises(SetupError, match="private_network"):
        Fetch(Settings(url_policy={"deny": ["preset:private"]}), print)
