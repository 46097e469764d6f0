"""One trial on a real server: timing, validity and drift."""
