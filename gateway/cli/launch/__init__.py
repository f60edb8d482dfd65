"""`headrace launch`: runs a coding agent on a server's model."""
