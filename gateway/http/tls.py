"""The server's certificate, and its replacement while the server runs."""

import asyncio
import ssl
from typing import NoReturn

from gateway import log
from gateway.config.schema import TlsConfig
from shared.errors import StartError

LOOK_SECONDS = 1


class Tls:
    """Each new connection takes `context`, and keeps it."""

    def __init__(self, config: TlsConfig) -> None:
        self._config = config
        self._tried = self._seen = self._stamp()
        self.context = _load(config)

    async def refresh(self) -> None:
        """Until cancelled."""
        while self._config.enable_ssl_refresh:
            await asyncio.sleep(LOOK_SECONDS)
            await asyncio.to_thread(self._look)

    def _look(self) -> None:
        # Files are read once they have stopped changing, as part of a chain can be valid alone.
        seen_before, self._seen = self._seen, self._stamp()
        if self._seen == seen_before != self._tried:
            self._tried = self._seen
            try:
                self.context = _load(self._config)
            except StartError as error:
                log.error("The old certificate stays in use: %s", error)
            else:
                log.info("New connections get the new certificate")

    def _stamp(self) -> list[object]:
        stamps: list[object] = []
        for path in filter(None, self._config.files.values()):
            try:
                status = path.stat()
                stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
            except OSError:
                stamps.append(None)
        return stamps


def _load(config: TlsConfig) -> ssl.SSLContext:
    for flag, path in config.files.items():
        try:
            if path:
                path.open("rb").close()  # OpenSSL's error would not say which
        except OSError as error:
            raise StartError(f"cannot read {flag} {path}: {error.strerror}") from error
    assert config.ssl_certfile
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2", "http/1.1"])
    context.verify_mode = config.ssl_cert_reqs
    try:
        fault = f"--ssl-certfile {config.ssl_certfile} and its key are not a matching pair in PEM"
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, _refuse_password)
        if config.ssl_ca_certs:
            fault = f"--ssl-ca-certs {config.ssl_ca_certs} is not a list of certificates in PEM"
            context.load_verify_locations(config.ssl_ca_certs)
        if config.ssl_ciphers:
            fault = f"--ssl-ciphers {config.ssl_ciphers!r} names no cipher"
            context.set_ciphers(config.ssl_ciphers)
    except OSError as error:
        raise StartError(fault) from error
    return context


def _refuse_password() -> NoReturn:
    raise StartError("the certificate's key has a password, and must be given without one")
