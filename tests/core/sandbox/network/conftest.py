from tests.support.sites import certificates, company_proxy, internet, secure_site, site  # noqa: F401
from tests.tools.harness import open_tools, tools  # noqa: F401
