"""Moving rows between the tokens' order and the buffer's. The kernels are in `csrc/`."""
