"""Turning a trace into a verdict, charts and a page."""
