"""What a model is, on any device: its layers, their tensors, and the formats that hold them."""
