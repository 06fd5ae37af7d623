"""Reading and writing the files in which quantised models are published.

`settings` reads a `quantization_config`, and `recognition` finds the tensors that make up a quantised weight. An
`Encoding`, in `encoding`, turns those into packed bytes or floats, and back. `inventory` matches a whole checkpoint to
a model, `stacks` reads a rank's experts from it, and `publishing` lays out the files for newly packed experts.
"""
