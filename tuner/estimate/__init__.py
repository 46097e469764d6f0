"""Memory and speed from numbers alone. Nothing here measures, or reads more than `data/`."""
