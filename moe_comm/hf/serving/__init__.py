"""What an export needs, besides the model's tensors, to serve as the original did."""
