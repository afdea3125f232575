"""How well models score on real data."""
