"""What must be right for the promises in SECURITY.md. It imports no front end."""
