"""Decides which job runs next, and where. It does no I/O."""
