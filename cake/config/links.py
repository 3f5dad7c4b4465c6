from cake.config.paths import ResolvedPath as ResolvedPath  # moved
from cake.config.paths import trace as trace  # moved
