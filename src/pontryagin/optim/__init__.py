"""The optimizers: stateful shells over the sweep and the maximisers."""
