"""Writes a change set to the host, for apply, undo and redo alike."""
