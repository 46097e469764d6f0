"""Memory and speed from numbers alone. Nothing here reads a file or measures anything."""
