"""Which models need a head of their own to be served."""

from transformers import PreTrainedConfig

#: The published models of these families are tied, though their config classes are not by default.
_TIED_WHEN_PUBLISHED = ("granitemoe", "hunyuan_v1_moe")


def needs_own_head(config: PreTrainedConfig) -> bool:
    """Returns whether a server may leave a tied head unfilled, unless it is also given as a tensor of its own.

    Servers tie the head only for families that were published so. SGLang never ties Mixtral's or Qwen3-MoE's.
    """
    is_tied_by_default = getattr(type(config), "tie_word_embeddings", False)
    return not (is_tied_by_default or config.model_type.startswith(_TIED_WHEN_PUBLISHED))
