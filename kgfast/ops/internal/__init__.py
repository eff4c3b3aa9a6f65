"""Ops that the built-in models use, and that `kgfast.ops` does not export."""
