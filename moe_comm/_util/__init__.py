"""Files, units, validation and other small things that know nothing of experts."""
