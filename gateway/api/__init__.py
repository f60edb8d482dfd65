"""HTTP. A dialect decodes a body into prompts and encodes the events that come back."""
