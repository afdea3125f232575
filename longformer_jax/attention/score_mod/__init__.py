"""A researcher's own score function: how it is traced and split, and the form in which the kernels take it."""
