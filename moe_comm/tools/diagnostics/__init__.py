"""What `moe-comm check` and `moe-comm bench` run."""
