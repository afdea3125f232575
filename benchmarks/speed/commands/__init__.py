"""Whole commands against their peers, on the CPU."""
