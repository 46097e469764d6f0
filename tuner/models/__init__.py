"""Models and their weights: finding them, and building other quantizations."""
