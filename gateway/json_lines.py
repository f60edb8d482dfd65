"""Makes JSON safe for readers that cut a stream or a file into lines."""

# JSON allows these in a string as they are, but Python's `splitlines` ends a line at each.
_ESCAPES = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def escape_line_breaks(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _ESCAPES:
            data = data.replace(raw, escaped)
    return data
