"""Uploaded files and batches, in SQLite and plain files."""
