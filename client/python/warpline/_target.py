"""Reads a target: the text that says where the replicas are."""

import concurrent.futures
import ipaddress
import re
import socket
import threading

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
