"""The kernels of fine-mapping's single-effect models, as every device provides them."""


class NetworkKernels:
    """Part of a `Backend`."""
