from cake.extensions.hooks import HookOutcome as HookOutcome  # moved
from cake.extensions.hooks import Hooks as Hooks  # moved
from cake.extensions.hooks import load_hooks as load_hooks  # moved
