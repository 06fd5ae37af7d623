"""The experts' modules and their arithmetic. Nothing here knows of communication.

`interface` has the three methods that a layer calls. `grouped` implements them by grouped GEMMs, `blocked` by GEMMs
over a few experts at a time on a CPU, and `per_module` by calling any modules. `choice` picks among the first two.
"""
