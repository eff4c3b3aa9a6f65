"""Type constraints: the entities that may answer each relation."""
