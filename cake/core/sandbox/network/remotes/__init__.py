"""The git relay: fetch and push with credentials that stay outside the sandbox."""
