"""The experts' modules and their arithmetic. Nothing here knows of communication.

`interface` has the three steps that a layer asks for. `grouped` does them by grouped GEMMs, `blocked` likewise on a
CPU, and `per_module` by calling any modules.
"""
