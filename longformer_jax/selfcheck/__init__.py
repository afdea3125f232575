"""Tries the attention back ends on this machine's device, for `doctor` and before training."""
