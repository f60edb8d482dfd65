"""Continuous batching over a transformers model, for machines where vLLM cannot run."""
