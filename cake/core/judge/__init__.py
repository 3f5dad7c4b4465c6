"""The stateless model that rules on each command before it runs."""
