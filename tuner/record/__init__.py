"""A pass-through to the user's Ollama, which keeps the application's requests in a file."""
