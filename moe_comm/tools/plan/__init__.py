"""Predicting a trace's cost on another cluster, and placing its experts."""
