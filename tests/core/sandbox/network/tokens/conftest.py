from tests.support.tokens import serve, service  # noqa: F401
