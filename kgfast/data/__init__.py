"""Graph types, readers, splits and statistics, on NumPy and Arrow. Imports no torch."""
