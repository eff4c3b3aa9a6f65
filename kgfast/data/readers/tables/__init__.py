"""What all tabular formats share: schemas, headers, and the roles of columns."""
