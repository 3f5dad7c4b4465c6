# ruff: noqa: F401
from cake.core.sandbox.backends.landlock_only import NEVER as NEVER  # moved
from cake.core.sandbox.backends.landlock_only import WEAK_WALLS as WALLS  # moved
