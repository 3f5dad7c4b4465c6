"""Keeps the values in a project's dotenv and key files out of tool results."""
