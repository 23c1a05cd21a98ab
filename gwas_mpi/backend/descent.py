"""The kernels of greedy coordinate descent, as every device provides them."""


class DescentKernels:
    """Part of a `Backend`."""
