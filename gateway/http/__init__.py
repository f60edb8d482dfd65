"""Connections: the listening socket, and Hypercorn with what it lacks."""
