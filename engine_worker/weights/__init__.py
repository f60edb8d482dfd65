"""Adapters, and the weights that a trainer sends."""
