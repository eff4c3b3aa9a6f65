"""The same work by other libraries, or in plain PyTorch."""
