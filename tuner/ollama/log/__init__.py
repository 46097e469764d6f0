"""The one reader of Ollama's logs. A value is unknown unless a line proves it."""
