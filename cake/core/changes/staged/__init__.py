"""Steps for each call of a session whose writes are staged."""
