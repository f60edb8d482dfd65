"""The schema of all settings, and the loader that fills it from flags and a file."""
