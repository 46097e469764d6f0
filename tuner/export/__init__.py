"""The winner in forms that Ollama and its users can take."""
