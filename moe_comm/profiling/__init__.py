"""Recording token traffic, and turning a trace into findings, predictions and a placement."""
