"""`headrace keys`."""
