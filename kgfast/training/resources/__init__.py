"""Memory estimates and limits, device selection, and weight snapshots."""
