"""A run's work directory, and all that it holds."""
