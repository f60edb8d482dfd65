"""The load harness. It drives any OpenAI-compatible server."""
