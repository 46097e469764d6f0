"""From the best trials to a winner that holds up on new samples."""
