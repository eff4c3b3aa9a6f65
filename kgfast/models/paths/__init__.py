"""The Path Ranking Algorithm: features, objectives, fitting, and the PRA link predictor."""
