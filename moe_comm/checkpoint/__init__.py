"""Saving and loading a training run under any layout."""
