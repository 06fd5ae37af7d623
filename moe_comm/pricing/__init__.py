"""The alpha-beta model: the predicted time of a collective, and of a whole training step."""
