"""Which rank holds which expert: the map, the solver that computes one, and migration between two."""
