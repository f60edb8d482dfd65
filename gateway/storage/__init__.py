"""Request records, uploaded files and batches, in SQLite and plain files."""
