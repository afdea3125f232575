"""Banded attention: one contract, several back ends.

Axis names in shape annotations: `batch`, `heads`, `head_dim`; `queries` and `keys` are sequence lengths;
`slots` is `left + right + 1`; `globals` is the number of global indices; `size` is the length of one device's shard.
"""
