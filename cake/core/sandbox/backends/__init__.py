"""The ways to build the walls: `native` (namespaces), `landlock_only` and `docker`.

A backend is one function that takes a `Policy` and the proxy, and returns a started `Sandbox`. It
translates the policy into the worker's SETUP request. If the worker runs on this machine, it hands
that to `client.open_on_host`; otherwise it gives `client.WorkerSandbox` a way to start one.

To add a backend, write its module here, call it from `launch.open_sandbox`, and add its name to the
`backend` setting. Adding the name to `CURRENT_BACKENDS` in the tests runs every wall test on it.
"""
