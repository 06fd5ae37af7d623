"""Routers, their losses, and capacity."""
