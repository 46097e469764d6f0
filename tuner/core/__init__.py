"""The knob table and the plain types that every layer shares."""
