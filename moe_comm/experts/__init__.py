"""The experts' modules, their arithmetic, and in `stores` the owners of their weights. Nothing here moves tokens.

`interface` has the three methods that a layer calls. `grouped` implements them by grouped GEMMs, `blocked` by GEMMs
over a few experts at a time on a CPU, and `per_module` by calling any modules. `choice` picks among the first two.
"""
