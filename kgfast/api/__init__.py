"""The public functions of `kgfast`, one module for each."""
