"""Banded attention against its peers."""
