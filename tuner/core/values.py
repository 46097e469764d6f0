"""A knob's value, and a configuration. None stands for a knob that is left to Ollama."""

Value = bool | int | str | None
Config = dict[str, Value]
