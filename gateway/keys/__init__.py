"""API keys: those of the config, and those that are made while the server runs."""
