"""Moving tokens to their experts and results back. Nothing here knows of experts' arithmetic, or of autograd.

`backend` is the interface, and `all_to_all` the back end that there is. `planner` sizes its calls on the host.
"""
