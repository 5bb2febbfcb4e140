"""Reads a target: the text that says where the replicas are."""

import concurrent.futures
import ipaddress
import os
import re
import socket
import threading
from typing import Any, NamedTuple

from warpline._errors import InvalidArgumentError

_UNIX = ("unix:", "unix-abstract:")

Address = tuple[socket.AddressFamily, Any]  # As a socket takes it.


def check_target(target: str) -> None:
    if not isinstance(target, str) or not target:
        raise InvalidArgumentError(f"target: got {target!r}; expected HOST:PORT or unix:PATH")
    if target.startswith(("http://", "https://")):
        raise InvalidArgumentError(f"target: {target!r} is a URL; expected HOST:PORT")
    if target.startswith(("/", "./", "../")):
        raise InvalidArgumentError(f"target: {target!r} is a path; a socket is named as unix:PATH")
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


def count_listed(target: str) -> "concurrent.futures.Future[int]":
    """How many replicas such a target lists, which takes a look-up for dns:.

    It is 0 if the look-up fails, if the target names its own DNS server, and for any other target.
    """
    count: concurrent.futures.Future[int] = concurrent.futures.Future()
    if target.startswith(_UNIX) or not names_several(target) or re.match("dns://[^/]", target):
        count.set_result(0)
    elif not target.startswith("dns:"):
        count.set_result(len(set(_addresses(target))))
    else:
        # getaddrinfo has no deadline, so it runs on a thread that can be left behind.
        host = _host(_addresses(target)[0])
        threading.Thread(target=lambda: count.set_result(_look_up(host)), daemon=True).start()
    return count


def _look_up(host: str) -> int:
    """A replica may have both an IPv4 and an IPv6 address, so this counts the commoner kind."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return 0
    families = [family for family, _ in {(entry[0], entry[4]) for entry in found}]
    return max(families.count(socket.AF_INET), families.count(socket.AF_INET6))


def is_local(target: str) -> bool:
    """Whether the target names this machine, which a proxy would take to mean its own."""
    if target.startswith(_UNIX):
        return True
    return any(_is_loopback(_host(address)) for address in _addresses(target))


def unix_path(target: str) -> str | None:
    """For unix:PATH and unix://PATH. gRPC reads a target as a URI, so odd ones are left to it."""
    found = re.fullmatch("unix:(?://(?=/)|(?!//))([^%?#,]+)", target)
    return found[1] if found else None


class Endpoint(NamedTuple):
    """A target that can be reached without gRPC's help."""

    host: str  # The name that a certificate must have.
    authority: str
    places: list[tuple[str, int]]  # Hosts with their ports. Empty for a Unix socket.
    path: str | None = None

    def resolve(self) -> set[Address]:
        """Blocks while names are looked up."""
        if self.path:
            return {(socket.AF_UNIX, self.path)}
        return {
            (entry[0], entry[4])
            for host, port in self.places
            for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        }


def endpoint_of(target: str) -> Endpoint | None:
    """None if gRPC might use a proxy, or has its own way to find the target."""
    if target.startswith(_UNIX):
        path = unix_path(target)
        return Endpoint("localhost", "localhost", [], path) if path else None
    addresses = _addresses(target)
    found = [re.fullmatch(r"(?:\[[^\]]+\]|[-\w.]+):([0-9]+)", one) for one in addresses]
    is_list = target.startswith(("ipv4:", "ipv6:"))
    if re.match("dns://[^/]", target) or not all(found) or (len(found) > 1 and not is_list):
        return None
    places = [(_host(one[0]), int(one[1])) for one in found if one]
    if not is_local(target) and any(_may_use_proxy(host) for host, _ in places):
        return None
    return Endpoint(places[0][0], addresses[0], places)


def _may_use_proxy(host: str) -> bool:
    """gRPC also reads ranges of addresses in no_proxy. Those are left to it."""
    if not any(name in os.environ for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        return False
    exempt = next(
        (os.environ[one] for one in ("no_grpc_proxy", "no_proxy") if one in os.environ), ""
    )
    names = {name.strip().lower() for name in exempt.split(",")} - {""}
    host = host.lower()
    return not any(host == name or host.endswith("." + name.lstrip(".")) for name in names)


def _addresses(target: str) -> list[str]:
    return re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/|/)?", "", target).rstrip(",").split(",")


def _host(address: str) -> str:
    with_port = re.fullmatch(r"\[(.*)\](?::.*)?|([^:]*):[^:]*", address)
    return (with_port[1] or with_port[2] or "") if with_port else address


def _is_loopback(host: str) -> bool:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".").rpartition(".")[2] == "localhost"
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified
