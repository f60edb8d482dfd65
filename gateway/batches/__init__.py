"""Durable batches: what is stored, and how it is run. Nothing here knows HTTP."""
