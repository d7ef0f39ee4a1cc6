"""The runner in NumPy and float32: the fallback, and the readable statement of the model."""
