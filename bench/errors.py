"""What ends a benchmark with one line and no traceback."""


class BenchError(Exception):
    pass
