"""Looking inside a model: traces, profiles and displays."""
