"""The models that a server has, and updates to their weights."""
