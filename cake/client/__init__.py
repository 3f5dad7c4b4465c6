"""A typed client for `cake serve`. See docs/server.md."""

from cake.client.client import Client, RemoteSession
from cake.client.connection import ServerError

__all__ = ["Client", "RemoteSession", "ServerError"]
