"""What the user's own tools need inside: their programs, package settings and caches."""
