from tests.support.sites import certificates, company_proxy, internet, secure_site, site  # noqa: F401
