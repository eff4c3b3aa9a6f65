"""Data about entities and triples: labels, descriptions, weights and times."""
