"""The way to a GPU: its memory, its compiler and its launches. Nothing here knows of models."""
