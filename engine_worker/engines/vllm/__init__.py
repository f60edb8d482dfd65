"""The production engine. This is the only package that imports vLLM."""
