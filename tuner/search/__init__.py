"""Which configuration to try next, and for how long to go on."""
