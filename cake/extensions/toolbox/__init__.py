"""The user's executables as tools."""
