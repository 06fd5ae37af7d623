"""Dispatch, experts and combine as one pipelined operation: the routed half of the layer."""
