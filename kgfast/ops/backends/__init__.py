"""The CPU and CUDA back ends, and the typed interface of their compiled kernels."""
