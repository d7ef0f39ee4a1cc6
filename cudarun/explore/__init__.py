"""Looking inside a loaded model: its description, traces and profiles."""
