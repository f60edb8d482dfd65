"""The listening socket."""

import contextlib
import errno
import ipaddress
import resource
import socket
from pathlib import Path

from shared.errors import StartError

BACKLOG = 4096
# Or the kernel would hold megabytes for each client that reads nothing, and hide that it does.
UNSENT_BYTES_IN_KERNEL = 128 * 1024
# A Python that was built against old Linux headers, as conda's is, has no name for it.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


class Listener:
    """Bound before anything else starts, so that a busy port ends the start at once."""

    def __init__(
        self,
        host: str,
        port: int,
        uds: Path | None = None,
        is_tls: bool = False,
        bound: socket.socket | None = None,
    ) -> None:
        """A front is given the socket that its supervisor has `bound`."""
        _raise_open_file_limit()
        self.uds = uds
        self.socket = bound or (_listen_at(uds) if uds else _listen_on(host, port))
        self.is_loopback, authority = False, "localhost"
        if not uds:
            bound_host, bound_port = self.socket.getsockname()[:2]
            address = ipaddress.ip_address(bound_host)
            self.is_loopback = address.is_loopback
            name = "localhost" if address.is_unspecified else host
            authority = f"[{name}]:{bound_port}" if ":" in name else f"{name}:{bound_port}"
        self.url = f"{'https' if is_tls else 'http'}://{authority}"

    def close(self) -> None:
        self.socket.close()
        if self.uds and _is_abandoned(self.uds):  # a successor may have the path by now
            self.uds.unlink(missing_ok=True)


def _listen_on(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=is_dual
        )
    except OSError as error:
        raise StartError(
            f"cannot listen on {host} port {port}: {_cause(error)}; choose another --port or --host"
        ) from error
    with contextlib.suppress(OSError):  # some sandboxes' kernels lack it
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, UNSENT_BYTES_IN_KERNEL)
    return listener


def _listen_at(path: Path) -> socket.socket:
    try:
        if _is_abandoned(path):
            path.unlink()
        return socket.create_server(str(path), family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        raise StartError(f"cannot listen on --uds {path}: {_cause(error)}") from error


def _is_abandoned(path: Path) -> bool:
    """A server that was killed leaves its socket's file behind."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED


def _cause(error: OSError) -> str:
    return str(error.strerror or error).partition(" (while")[0]


def _raise_open_file_limit() -> None:
    """Each stream is an open file, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
