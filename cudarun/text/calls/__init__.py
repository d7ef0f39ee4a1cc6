"""Tool calls: the tools on offer, how each model writes a call, and how calls are read and enforced."""
