"""Many tasks, each on a clone of its own. See docs/batch.md."""
