"""The servers that a study can run on, behind one protocol that loads a configuration."""
