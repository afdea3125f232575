"""Tries the attention back ends on this machine's device: before a kernel's first use, and for `doctor`."""
