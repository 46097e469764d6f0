"""Whether a configuration keeps the answers: their drift, and the user's own check."""
