"""How a worker attaches to a front, and the link that carries that to another machine."""
