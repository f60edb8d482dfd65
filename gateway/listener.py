"""The listening socket, and Hypercorn's settings for it."""

import contextlib
import ipaddress
import logging
import resource
import socket
import sys

from hypercorn.config import Config

from shared.errors import StartError

BACKLOG = 4096
# Longer than clients and proxies keep an idle connection, so that it is they who close it.
KEEP_ALIVE_SECONDS = 650


class Listener:
    """Bound before anything else starts, so that a busy port ends the start at once."""

    def __init__(self, host: str, port: int) -> None:
        _raise_open_file_limit()
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=BACKLOG)
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise StartError(
                f"cannot listen on {host} port {port}: {cause}; choose another --port or --host"
            ) from error
        bound_host, bound_port = self._socket.getsockname()[:2]
        address = ipaddress.ip_address(bound_host)
        self.is_loopback = address.is_loopback
        name = "localhost" if address.is_unspecified else host
        self.url = f"http://[{name}]:{bound_port}" if ":" in name else f"http://{name}:{bound_port}"

    def hand_to_hypercorn(self) -> Config:
        config = Config()
        config.bind = [f"fd://{self._socket.detach()}"]
        config.backlog = BACKLOG
        config.keep_alive_timeout = KEEP_ALIVE_SECONDS
        config.keep_alive_max_requests = sys.maxsize
        config.h2_max_concurrent_streams = 512
        config.include_server_header = False
        config.errorlog = logging.getLogger("hypercorn")
        return config


def _raise_open_file_limit() -> None:
    """Each stream is an open file, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
