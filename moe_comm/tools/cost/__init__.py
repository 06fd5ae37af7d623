"""Predicting the time and the memory of a training step, and searching for its best layout."""
