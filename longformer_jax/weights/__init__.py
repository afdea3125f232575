"""Checkpoint files as plain named arrays."""
