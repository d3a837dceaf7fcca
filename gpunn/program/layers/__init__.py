"""A network as a list of layers, each with its backward pass beside it."""
