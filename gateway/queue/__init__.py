"""Holds every accepted job, and decides where and when it runs. It does no I/O."""
