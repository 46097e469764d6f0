"""The user's requests."""
