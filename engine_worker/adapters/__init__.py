"""Serving a PEFT adapter as the model: it is merged into its base once, and cached."""
