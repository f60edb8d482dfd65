"""Reads and writes tables. Each format has a module, with `read` and `write`."""
