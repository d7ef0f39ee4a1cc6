"""Shows text, tables, tokens and plots in a terminal or a notebook. It knows nothing of the engine."""
