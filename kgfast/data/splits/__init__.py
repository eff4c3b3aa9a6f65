"""Training, validation and test splits without leakage."""
