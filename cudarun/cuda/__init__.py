"""The GPU runner: device, weight packing, launchers, forward pass and graphs."""
