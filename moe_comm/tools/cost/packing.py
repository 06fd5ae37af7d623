"""The size of packed experts."""

#: The bytes of a code, and its share of the scale that it has with the other values of a block of the usual size.
BYTES_PER_VALUE = {"fp8": 1 + 4 / 128**2, "mxfp4": 1 / 2 + 1 / 32, "int4": 1 / 2 + 2 / 32, "nvfp4": 1 / 2 + 1 / 16}
