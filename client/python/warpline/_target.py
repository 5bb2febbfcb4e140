"""Reads a target: the text that says where the replicas are."""

import ipaddress
import re

from warpline._errors import InvalidArgumentError

_UNIX = ("unix:", "unix-abstract:")


def check_target(target: str) -> None:
    if not isinstance(target, str) or not target:
        raise InvalidArgumentError(f"target: got {target!r}; expected HOST:PORT or unix:PATH")
    if target.startswith(("http://", "https://")):
        raise InvalidArgumentError(f"target: {target!r} is a URL; expected HOST:PORT")
    if target.startswith(_UNIX):
        return
    # gRPC would take a port's leading digits modulo 65,536, and connect to whatever is there.
    for address in re.split("[,/]", target):
        port = re.search(r":\s*([-+]?[0-9]+)[^:\]]*$", address)
        if port and not 1 <= int(port[1]) <= 65535:
            raise InvalidArgumentError(f"the target's port: got {port[1]}, expected 1 to 65535")


def names_several(target: str) -> bool:
    """Whether the target is written in a form that is meant for several replicas."""
    return target.startswith("dns:") or "," in target


def is_local(target: str) -> bool:
    """Whether the target names this machine, which a proxy would take to mean its own."""
    if target.startswith(_UNIX):
        return True
    addresses = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/|/)?", "", target)
    return any(map(_is_loopback, addresses.split(",")))


def _is_loopback(address: str) -> bool:
    with_port = re.fullmatch(r"\[(.*)\](?::.*)?|([^:]*):[^:]*", address)
    host = (with_port[1] or with_port[2] or "") if with_port else address
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified
