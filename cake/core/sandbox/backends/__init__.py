"""The ways to build the walls: namespaces, Landlock alone, or a container."""
