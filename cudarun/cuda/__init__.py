"""The GPU runner: the model and its blocks, their memory, and the graphs that replay them."""
