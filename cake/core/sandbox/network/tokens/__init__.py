"""Tokens that commands can use and cannot see: the proxy puts them into requests on the way out."""
