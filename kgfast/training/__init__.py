"""Trainers, and the pipeline that fits, calibrates, tests, refits and saves a link predictor."""
