"""Tells when a command must ignore `HTTP_PROXY`, which would be sent the key and the prompts."""

import ipaddress

import httpx


def is_on_this_machine(url: str) -> bool:
    host = httpx.URL(url).host.rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
