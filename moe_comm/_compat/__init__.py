"""Every use of another library's private names, with one file for each feature.

A name that a release has dropped breaks only the feature that needs it, with an error that says so. See `lookup`.
"""
