"""Each command's steps, in order. Only this package wires the others together."""
