"""The chat schema, into which each dialect decodes its conversation."""
