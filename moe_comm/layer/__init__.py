"""The layer: route, dispatch, experts, combine.

`forward.py` is the whole forward pass, and `backward.py` its mirror. `schedule.py` orders their chunks. `moe.py`,
`compiled.py` and `dispatcher.py` are the ways in, and `autograd.py` ties a pass into a model's graph.
"""
