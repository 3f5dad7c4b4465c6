"""The one route to a tool: validation, hooks, the judge and the user's permission."""
