from cake.core.changes.roots import Layer as Layer  # moved
