"""The listening socket."""

import contextlib
import ipaddress
import resource
import socket

from shared.errors import StartError

BACKLOG = 4096


class Listener:
    """Bound before anything else starts, so that a busy port ends the start at once."""

    def __init__(self, host: str, port: int) -> None:
        _raise_open_file_limit()
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self.socket = socket.create_server((host, port), family=family, backlog=BACKLOG)
        except OSError as error:
            cause = str(error.strerror).partition(" (while")[0]
            raise StartError(
                f"cannot listen on {host} port {port}: {cause}; choose another --port or --host"
            ) from error
        bound_host, bound_port = self.socket.getsockname()[:2]
        address = ipaddress.ip_address(bound_host)
        self.is_loopback = address.is_loopback
        name = "localhost" if address.is_unspecified else host
        self.url = f"http://[{name}]:{bound_port}" if ":" in name else f"http://{name}:{bound_port}"


def _raise_open_file_limit() -> None:
    """Each stream is an open file, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
