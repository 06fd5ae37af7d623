"""The price list that the layer, `plan`, `place`, `cost` and `bench` all read. Nothing here imports torch.

- `hardware.py` has every assumed rate and overhead, and the default links.
- `dispatch.py` chooses hops and chunks, and says how many rows remain after deduplication.
- `rows.py` gives the bytes of a row on the wire.
- `experts.py` prices an expert row, and the lending of a copy.
- `following.py` prices the tokens that follow lent copies.
- `alpha_beta.py` prices a collective from the steps in `algorithms.py`, and `fit.py` fits links to measured times.
- `limits.py` and `presets.py` hold the commands' limits, and the models that they know by name.
"""
