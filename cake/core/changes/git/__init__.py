"""What changes inside a git directory mean."""
