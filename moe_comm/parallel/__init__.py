"""Training a model that holds MoE layers: sharding, losses, clipping and checkpoints."""
