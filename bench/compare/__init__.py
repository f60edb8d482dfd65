"""Headrace against its peers, on the same engine, flags and requests."""
