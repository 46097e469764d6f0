"""Talking to Ollama: its installation, process, API and log."""
