"""The flags for the address, TLS, proxies, logs and traces, and the settings that they make."""

import re
import ssl
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gateway.cli import values
from gateway.logs import ROTATIONS
from gateway.paths import from_home
from gateway.settings import LogSettings, TlsSettings
from shared.errors import StartError

_POLLED_PATHS = "/live,/health,/metrics,/status"
_CERT_REQS = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}
_OTLP_GRPC_PORT = 4317


def add_network(add: Any) -> None:
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=values.port, default=8000, help="default: %(default)s; 0 takes a free one")
    add("--uds", type=values.path, metavar="PATH", help="a Unix socket, in place of a port")
    add("--root-path", type=_root_path, default="", metavar="PATH", help="a prefix for all routes")
    add(
        "--forwarded-allow-ips",
        type=values.networks,
        nargs="*",
        default=[],
        metavar="CIDR",
        help="proxies whose X-Forwarded-For is believed (default: none)",
    )
    for flag, meaning in (
        ("--ssl-certfile", "the server's certificate and its chain, in PEM"),
        ("--ssl-keyfile", "its key, unless that is in the same file"),
        ("--ssl-ca-certs", "the authorities that sign clients' certificates"),
    ):
        add(flag, type=_tls_file, metavar="FILE", help=meaning)
    add(
        "--ssl-cert-reqs",
        type=_cert_reqs,
        default=ssl.CERT_NONE,
        metavar="MODE",
        help="a client's certificate is: none or 0 (the default), optional or 1, required or 2",
    )
    add("--ssl-ciphers", metavar="LIST", help="for TLS 1.2, in OpenSSL's form")
    add("--enable-ssl-refresh", action=BooleanOptionalAction, help="take up replaced files")


def add_logs(add: Any) -> None:
    for flag, choices, default in (
        ("--log-level", ["debug", "info", "warning", "error"], "info"),
        ("--log-format", ["text", "json"], "text"),
        ("--log-rotation", list(ROTATIONS), "daily"),
    ):
        add(flag, type=str.lower, choices=choices, default=default, help="default: %(default)s")
    add("--log-file", type=values.path, metavar="FILE", help="in place of standard error")
    add(
        "--log-keep",
        type=values.positive,
        default=14,
        metavar="N",
        help="rotated files to keep (default: %(default)s)",
    )


def add_request_logs(add: Any) -> None:
    add(
        "--disable-access-log",
        "--disable-uvicorn-access-log",
        action=BooleanOptionalAction,
        help="log no line for each request",
    )
    add(
        "--disable-access-log-for-endpoints",
        type=values.words,
        nargs="*",
        default=[values.words(_POLLED_PATHS)],
        metavar="PATH",
        help=f"default: {_POLLED_PATHS}",
    )
    add(
        "--otlp-traces-endpoint",
        type=_traces_endpoint,
        metavar="URL",
        help="send spans to this collector, by OTLP over HTTP",
    )


def log_settings(args: Namespace) -> LogSettings:
    is_json = args.log_format == "json"
    return LogSettings(args.log_level, is_json, args.log_file, args.log_rotation, args.log_keep)


def tls_settings(args: Namespace) -> TlsSettings | None:
    if not args.ssl_certfile:
        for name in (
            "ssl_keyfile",
            "ssl_ca_certs",
            "ssl_cert_reqs",
            "ssl_ciphers",
            "enable_ssl_refresh",
        ):
            if getattr(args, name):
                raise StartError(f"--{name.replace('_', '-')} needs --ssl-certfile")
        return None
    if args.ssl_cert_reqs and not args.ssl_ca_certs:
        raise StartError("--ssl-cert-reqs needs --ssl-ca-certs, to check certificates against")
    return TlsSettings(
        certfile=args.ssl_certfile,
        keyfile=args.ssl_keyfile,
        ca_certs=args.ssl_ca_certs,
        client_certificates=args.ssl_cert_reqs,
        ciphers=args.ssl_ciphers,
        refreshes=bool(args.enable_ssl_refresh),
    )


def _tls_file(text: str) -> Path:
    """Empty, as from a variable that is not set, it must not turn TLS off."""
    if not text.strip():
        raise ArgumentTypeError("is empty: name a file, or leave the flag out")
    return from_home(text)


def _root_path(text: str) -> str:
    parts = list(filter(None, text.strip().split("/")))
    if not all(re.fullmatch(r"[\w~.-]+", part, re.ASCII) and part.strip(".") for part in parts):
        raise ArgumentTypeError(f"{text!r} is not a plain path, such as /llm")
    return "".join(f"/{part}" for part in parts)


def _cert_reqs(text: str) -> ssl.VerifyMode:
    for name, mode in _CERT_REQS.items():
        if text.strip().lower().removeprefix("cert_") in (name, str(mode.value)):
            return mode
    raise ArgumentTypeError(f"{text!r} is not none, optional, required, 0, 1 or 2")


def _traces_endpoint(text: str) -> str | None:
    if not (text := text.strip()):
        return None
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == _OTLP_GRPC_PORT:
        raise ArgumentTypeError("spans go by HTTP, not gRPC: give a URL such as http://host:4318")
    return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()
