"""Schemas and grammars for structured output."""
