"""What is known of a study, and what follows from it. Nothing here does I/O."""
