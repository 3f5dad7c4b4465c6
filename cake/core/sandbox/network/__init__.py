"""The only way out of the sandbox: who may reach which host, and the proxy that enforces it."""
