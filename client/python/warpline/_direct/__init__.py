"""Carries operations over sockets of our own, on the caller's thread or event loop.

grpcio passes each message between several threads, which takes longer than the server's whole
answer to a small call. So operations travel on *lines*: long-lived Run streams, each with its own
connection. Lines cover only the good case. Whatever finds no line, or loses it, goes through
grpcio, which waits out slow links and says what is wrong.

    link.py     a socket, with or without TLS
    http2.py    one gRPC stream on a link
    line.py     many callers' requests on one stream, in bundles
    lines.py    a client's lines to its replicas
"""
