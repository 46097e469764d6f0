"""One trial on a real server: its timing, and whether it did the whole job."""
