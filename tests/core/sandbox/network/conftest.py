import pytest

from tests.support.box import _box
from tests.support.sites import certificates, company_proxy, internet, secure_site, site  # noqa: F401
from tests.tools.harness import open_tools, tools  # noqa: F401


@pytest.fixture(params=["native", "docker"])
async def both(request, repo, monkeypatch):
    """Each backend that has a loopback of its own."""
    async for each in _box(request.param, monkeypatch):
        yield each
