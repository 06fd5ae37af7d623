"""The files of a trace, and reading them or other programs' files."""
