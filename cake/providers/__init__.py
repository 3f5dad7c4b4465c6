"""Model adapters behind one conversation model."""
