"""Every use of another library's private names, with one file for each feature."""
