"""Flax NNX modules and their configs."""
