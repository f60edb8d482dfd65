"""The side of a weight update that runs in each rank of an engine."""
