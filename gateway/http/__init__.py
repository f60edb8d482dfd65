"""The listening socket, TLS, HTTP/1.1, and every patch to Hypercorn and uvloop.

Each module gives the reason for its patch. They use private parts of those libraries, so
`pyproject.toml` caps their versions. The app itself needs nothing but ASGI.
"""
