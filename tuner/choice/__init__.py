"""Which of the user's models is the fastest that still gets their requests right."""
