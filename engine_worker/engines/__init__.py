"""Engines turn token ids into more token ids. `protocol.py` says what one must do."""
