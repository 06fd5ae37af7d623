"""Which models need a head of their own to be served."""

from transformers import PreTrainedConfig

#: The families whose head a server ties to the embedding if the config says so.
_TIED_BY_SERVERS = frozenset({"granitemoe", "granitemoeshared", "granitemoehybrid"})


def needs_own_head(config: PreTrainedConfig) -> bool:
    """Returns whether a server would leave this family's head unfilled, unless it is given as a tensor of its own."""
    return config.model_type not in _TIED_BY_SERVERS
