"""Groups of ranks, their topology, the exchanges between them, and the check that they are in step."""
