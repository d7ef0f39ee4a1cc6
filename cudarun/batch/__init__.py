"""Runs a file of prompts, or a Ray dataset of them, in one process or on Ray workers."""
