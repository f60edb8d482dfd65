"""All that reaches into vLLM's internals, and all that differs between its versions.

A patch names what it depends on with `checks.require`, so a vLLM that has moved it does not start.
"""
