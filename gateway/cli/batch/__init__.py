"""`headrace batch`: a client of the Batch API, which can bring its own server."""
