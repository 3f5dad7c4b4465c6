"""A batch as one Indexed Job. See docs/kubernetes.md."""
