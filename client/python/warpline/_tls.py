"""TLS options, and credentials that follow their files."""

import base64
import contextlib
import os
import re
import ssl
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import grpc

from warpline._errors import InvalidArgumentError

_REFRESH_SECONDS = 0.5
# Tags in DER, the encoding of certificates.
_SEQUENCE, _TWO_DIGIT_YEAR_TIME = 0x30, 0x17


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


def _der_elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and content of each element in `der`."""
    elements, at = [], 0
    while at < len(der):
        tag, size = der[at : at + 2]
        at += 2
        if size & 0x80:  # The low bits count the bytes that hold the size.
            end = at + (size & 0x7F)
            size, at = int.from_bytes(der[at:end], "big"), end
        elements.append((tag, der[at : at + size]))
        at += size
    return elements


def _validity(pem: bytes) -> tuple[datetime, datetime]:
    """When the file's first certificate starts and ends. The ssl module has no call for this."""
    body = re.split(rb"-----(?:BEGIN|END) [A-Z0-9 ]*CERTIFICATE-----", pem)[1]
    certificate = _der_elements(base64.b64decode(body))[0][1]
    fields = _der_elements(_der_elements(certificate)[0][1])
    # The sequences are the signature algorithm, the issuer, the validity and more.
    validity = [content for tag, content in fields if tag == _SEQUENCE][2]
    times = []
    for tag, text in _der_elements(validity):
        century = b"" if tag != _TWO_DIGIT_YEAR_TIME else b"19" if text >= b"50" else b"20"
        when = datetime.strptime((century + text).decode(), "%Y%m%d%H%M%SZ")
        times.append(when.replace(tzinfo=timezone.utc))  # noqa: UP017 (UTC needs Python 3.11)
    return times[0], times[1]


class Credentials:
    """Stands in for gRPC's file watcher, which Python lacks. One `refresh` runs at a time."""

    def __init__(self, tls: Tls) -> None:
        if (tls.cert is None) != (tls.key is None):
            raise InvalidArgumentError("tls: give both cert and key, or neither")
        self._tls = tls
        self._pems = self._read()
        self.server_name = tls.server_name
        # For gRPC, and for our own sockets. Only gRPC knows its default roots, so without `ca`
        # there is no context. Once there is one, there always is.
        self.current, self.context = self._checked(self._pems)

    def refresh(self) -> bool:
        """Whether `current` has just changed, because the files did."""
        if time.monotonic() >= self._next_look:
            # Files that are halfway through being replaced, or whose certificate is not valid yet,
            # must not cost working connections.
            with contextlib.suppress(OSError, InvalidArgumentError):
                if (pems := self._read()) != self._pems:
                    current, context = self._checked(pems)
                    if self.context and not context:  # The new `ca` cannot be loaded.
                        return False
                    self.current, self.context, self._pems = current, context, pems
                    return True
        return False

    def why_out_of_date(self) -> str | None:
        """Says so if the certificate in use has expired since it was read."""
        return self._date_problem(self._pems[2])

    def _read(self) -> list[bytes | None]:
        self._next_look = time.monotonic() + _REFRESH_SECONDS
        return [_read_pem(name, getattr(self._tls, name)) for name in ("ca", "key", "cert")]

    def _checked(
        self, pems: list[bytes | None]
    ) -> tuple[grpc.ChannelCredentials, ssl.SSLContext | None]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_alpn_protocols(["h2"])
        if self._tls.cert is not None:
            try:
                context.load_cert_chain(self._tls.cert, self._tls.key, password="")
                problem = self._date_problem(pems[2])
            except (IndexError, ValueError, ssl.SSLError) as error:
                raise InvalidArgumentError(f"tls: cert and key are not a pair: {error}") from None
            if problem:
                raise InvalidArgumentError(f"tls: {problem}")
        for_grpc = grpc.ssl_channel_credentials(*pems)
        try:
            context.load_verify_locations(cadata=(pems[0] or b"").decode("ascii", "ignore"))
        except (ValueError, ssl.SSLError):
            return for_grpc, None
        return for_grpc, context

    def _date_problem(self, cert: bytes | None) -> str | None:
        if cert is None:
            return None
        start, end = _validity(cert)
        name = f"the client's certificate {str(self._tls.cert)!r}"
        if time.time() > end.timestamp():
            return f"{name} expired at {end:%Y-%m-%d %H:%M:%S} UTC"
        if time.time() < start.timestamp():
            return f"{name} is not valid until {start:%Y-%m-%d %H:%M:%S} UTC"
        return None
