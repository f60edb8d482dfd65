"""Replicas on other machines: both ends of the link between a front and `headrace worker`."""
