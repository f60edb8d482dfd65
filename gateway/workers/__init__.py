"""How a worker attaches to a front, over a local socket or an encrypted link."""
