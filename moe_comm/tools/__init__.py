"""The profiler, the planners and the diagnostics. Training needs none of them."""
