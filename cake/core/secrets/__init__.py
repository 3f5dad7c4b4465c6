"""Keeps keys out of everything that cake stores, shows or sends."""
