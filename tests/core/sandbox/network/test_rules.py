from contextlib import suppress
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.config.settings import SandboxSettings
from cake.core.sandbox.network import addresses
from cake.core.sandbox.network.addresses import plain_host
from cake.core.sandbox.network.proxy import EgressProxy
from cake.core.sandbox.network.rules import HostRefused, HostRules, NotGranted
from cake.errors import SetupError
from tests.support.internet import PUBLIC


async def route(host, *found, port=443, granted=True, allow=(), deny=()):
    """Only decides; nothing here connects."""

    async def resolver(name):
        return found

    rules = HostRules(SandboxSettings(allow_hosts=allow, deny_hosts=deny), print, resolver)
    return await rules.route(host, port, [host] if granted else [], tls=True)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1"),
        *("100.64.0.1", "169.254.1.1", "169.254.169.254", "168.63.129.16", "224.0.0.1"),
        *("::1", "::", "fe80::1", "fd00::1", "fec0::1", "::ffff:10.0.0.1", "::127.0.0.1"),
        *("64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
async def test_a_grant_never_opens_an_inner_address(address):
    for host, found in (("a.test", [address]), ("a.test", [PUBLIC, address]), (address, [])):
        with pytest.raises(HostRefused, match="allow_hosts") as refusal:
            await route(plain_host(host), *found)
        assert not isinstance(refusal.value, NotGranted)


async def test_a_grant_of_a_name_alone_covers_ssh_and_the_web():
    for port in (22, 80, 443):
        assert await route("a.test", PUBLIC, port=port)
    with pytest.raises(NotGranted):
        await route("a.test", PUBLIC, port=25)
    assert await route("a.test", PUBLIC, port=25, allow=["a.test"])


async def test_a_grant_opens_public_addresses_but_not_this_machines(monkeypatch):
    for address in (PUBLIC, "2a11::1", f"64:ff9b::{PUBLIC}"):
        assert (await route("a.test", address)).addresses == [ip_address(address)]
    assert ip_address("127.0.0.1") in addresses.own_addresses()
    monkeypatch.setattr(addresses, "own_addresses", lambda: {ip_address(PUBLIC)})
    with pytest.raises(HostRefused):
        await route("a.test", PUBLIC)


@pytest.mark.parametrize(
    ("entry", "host", "address", "opens"),
    [
        (" A.Test. ", "a.test", PUBLIC, True),
        ("a.test", "b.a.test", PUBLIC, False),
        ("a.test:8443", "a.test", PUBLIC, False),
        ("a.test", "a.test", "127.0.0.1", True),
        ("a.test", "a.test", "169.254.169.254", False),
        ("*.a.test", "c.b.a.test", "10.0.0.1", True),
        ("*.a.test", "b.a.test", "127.0.0.1", False),
        ("*.a.test", "a.test", PUBLIC, False),
        ("*.a.test", "nota.test", PUBLIC, False),
        ("*", "a.test", PUBLIC, True),
        ("*", "a.test", "10.0.0.1", False),
        ("127.0.0.1:443", "127.0.0.1", None, True),
        ("127.0.0.1:80", "127.0.0.1", None, False),
        ("[::1]:443", "::1", None, True),
        ("169.254.169.254", "169.254.169.254", None, True),
    ],
)
async def test_allow_hosts(entry, host, address, opens):
    opened = False
    with suppress(HostRefused):
        opened = (await route(host, address, granted=False, allow=[entry])).listed
    assert opened == opens


@pytest.mark.parametrize("entry", ["b.a.test", "*.a.test", "b.a.test:443", PUBLIC, "*"])
async def test_deny_hosts_wins(entry):
    with pytest.raises(HostRefused, match="deny_hosts"):
        await route("b.a.test", PUBLIC, allow=["b.a.test"], deny=[entry])


@pytest.mark.parametrize("entry", ["https://a.test", "a.*", "a.test:0", "10.0.0.0/8", "", "*.0.1"])
def test_a_bad_entry_stops_the_start(entry):
    with pytest.raises(SetupError, match=r"\[sandbox\] deny_hosts has"):
        EgressProxy(SandboxSettings(deny_hosts=[entry]), None)


@pytest.mark.parametrize(
    "text", ["127.1", "0x7f000001", "2130706433", "0177.0.0.1.", "[::ffff:7f00:1]"]
)
def test_an_address_has_one_spelling(text):
    assert plain_host(text) == "127.0.0.1"


@settings(max_examples=300)
@given(st.text("aF01x.:[]%-_ \n\0é", max_size=12))
def test_the_canonical_form_is_stable(text):
    with suppress(ValueError):
        host = plain_host(text)
        assert plain_host(host) == host and set(host) <= set("abcdefx0123456789.:-_")


async def test_names_that_only_the_company_proxy_knows(monkeypatch):
    with pytest.raises(OSError, match="not found"):
        await route("a.test")
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    assert (await route("a.test")).upstream.url == "http://proxy.test:3128"
    assert (await route("wiki", allow=["wiki"])).upstream
    for inner in ("wiki", "service.internal"):
        with pytest.raises(OSError, match="not found"):
            await route(inner)
    with pytest.raises(HostRefused):
        await route("a.test", "10.0.0.1")
    assert not (await route("127.0.0.1", allow=["127.0.0.1"])).upstream
    monkeypatch.setenv("NO_PROXY", "x.test, .a.test")
    assert not (await route("b.a.test", PUBLIC)).upstream


@pytest.mark.parametrize("granted", [False, True])
async def test_localhost_is_refused_with_the_entry_that_opens_it(granted):
    found = ("localhost", "127.0.0.1", "::1")
    with pytest.raises(HostRefused, match='adding "localhost:443"') as refusal:
        await route(*found, granted=granted)
    assert not isinstance(refusal.value, NotGranted)  # That would advise a grant.
    assert (await route(*found, granted=granted, allow=["localhost:443"])).listed


async def test_a_proxy_that_cannot_be_used_is_not_bypassed(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://ada:secret@proxy.test")
    with pytest.raises(OSError, match="ALL_PROXY") as error:
        await route("a.test", PUBLIC)
    assert "secret" not in str(error.value)


async def test_nobody_is_told_to_ask_for_an_inner_address():
    with pytest.raises(HostRefused, match="only the user can open"):
        await route("127.0.0.1", granted=False)
