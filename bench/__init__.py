"""Load generation and comparisons. Run it as `python -m bench`."""
