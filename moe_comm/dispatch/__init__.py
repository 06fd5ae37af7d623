"""Moving tokens to their experts and results back. Nothing here knows of experts' arithmetic, or of autograd.

`planner` decides what travels in a call. A `transport` moves the rows, and `all_to_all` is the default one. `arrival`
orders the rows that have arrived by expert.
"""
