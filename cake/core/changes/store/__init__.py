"""Keeps snapshots and the steps that can be undone."""
