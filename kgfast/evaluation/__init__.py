"""Scorers, ranking metrics, calibration and classification metrics."""
