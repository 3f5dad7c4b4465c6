"""The kernel's walls around commands and file tools.

`launch.open_sandbox` turns the settings into a `policy`, which one of the `backends` enforces.
Callers see only `interface.Sandbox`. Behind it, `client` talks to the `worker` inside the walls,
and `network` is the only way out.
"""
