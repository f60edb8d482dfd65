"""Hypercorn's settings."""

import logging
import sys
import time

from hypercorn.config import Config


class HttpConfig(Config):
    # Longer than clients and proxies keep an idle connection, so that it is they who close it.
    keep_alive_timeout = 650
    # On reaching this, Hypercorn closes an HTTP/2 connection with streams still in flight.
    keep_alive_max_requests = sys.maxsize
    h2_max_concurrent_streams = 512
    include_server_header = False
    errorlog = logging.getLogger("hypercorn")

    def __init__(self, send_timeout: float) -> None:
        self.send_timeout = send_timeout
        self._second = 0
        self._headers: list[tuple[bytes, bytes]] = []

    def response_headers(self, protocol: str) -> list[tuple[bytes, bytes]]:
        """Only the date, which need not be written out anew for each reply."""
        if (second := int(time.time())) != self._second:
            self._second, self._headers = second, super().response_headers(protocol)
        return self._headers
