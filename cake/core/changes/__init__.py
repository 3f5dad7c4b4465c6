"""Snapshots, overlays, and the one routine that applies or undoes them."""
