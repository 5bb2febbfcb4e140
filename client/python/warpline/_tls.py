"""TLS options, and credentials that follow their files."""

import contextlib
import os
import ssl
import time
from dataclasses import dataclass
from pathlib import Path

import grpc

from warpline._errors import InvalidArgumentError

_REFRESH_SECONDS = 1.0


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Calls pick up changes to them within a second, on new connections.

    Attributes:
        ca: Who may have signed the server's certificate. None: gRPC's default roots.
        cert: With `key`, for mutual TLS.
        server_name: The name to expect in the certificate, if not the target's.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


def _read_pem(name: str, path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    pem = Path(path).read_bytes()
    if b"-----BEGIN " not in pem or b"-----END " not in pem:
        raise InvalidArgumentError(f"tls: {name} {os.fspath(path)!r} is not a PEM file")
    return pem


class Credentials:
    """Stands in for gRPC's file watcher, which Python lacks. Not thread-safe."""

    def __init__(self, tls: Tls) -> None:
        if (tls.cert is None) != (tls.key is None):
            raise InvalidArgumentError("tls: give both cert and key, or neither")
        self._tls = tls
        self._pems: list[bytes | None] = []
        self._load()

    def current(self) -> grpc.ChannelCredentials:
        """The same object until the files change."""
        if time.monotonic() >= self._next_look:
            # Files that are halfway through being replaced must not cost working connections.
            with contextlib.suppress(OSError, InvalidArgumentError):
                self._load()
        return self._current

    def _load(self) -> None:
        self._next_look = time.monotonic() + _REFRESH_SECONDS
        pems = [_read_pem(name, getattr(self._tls, name)) for name in ("ca", "key", "cert")]
        if pems == self._pems:
            return
        if self._tls.cert is not None:
            try:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.load_cert_chain(self._tls.cert, self._tls.key, password="")
            except ssl.SSLError as error:
                raise InvalidArgumentError(f"tls: cert and key are not a pair: {error}") from None
        self._pems, self._current = pems, grpc.ssl_channel_credentials(*pems)
