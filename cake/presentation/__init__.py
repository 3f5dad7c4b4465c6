"""Verdicts, diffs and summaries in words, made from typed events and results."""
