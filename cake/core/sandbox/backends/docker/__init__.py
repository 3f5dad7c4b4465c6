"""The Docker backend: the same worker and policy, with a container as the walls."""
