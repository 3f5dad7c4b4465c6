"""Keeps a project's own settings, hooks and tools without effect until the user approves them."""
