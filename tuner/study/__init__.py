"""What a study stores, and reading it back."""
