"""Each job's steps, in order."""
