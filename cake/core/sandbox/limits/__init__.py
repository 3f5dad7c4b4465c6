"""Bounds on the memory, the processes and the disk space that commands take."""
