"""Errors and plain types, which every layer shares."""
