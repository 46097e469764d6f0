"""The operating system: files, locks, child processes, signals and quoting."""
