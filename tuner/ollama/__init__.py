"""Everything that knows Ollama: its installation, process, API, logs and files."""
