"""Moving tokens to their experts and results back.

`planner` sizes a call on the host, `trip` carries one chunk through the hops and back, `schedule` interleaves
the chunks, and `dispatcher` offers all that to people with their own experts.
"""
