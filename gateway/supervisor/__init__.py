"""Starts, watches and replaces fronts and workers. It reads none of their requests or tokens."""
