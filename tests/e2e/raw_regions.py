"""Shared memory as the proto describes it, with none of the client libraries' help."""

import fcntl
import mmap
import os
import secrets
import socket

import numpy as np
from raw import connect, header, pb

SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def memfd(size, seals=SEALS):
    file = os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "r+b")
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
    return file


class Region:
    def __init__(self, number, file, size):
        self.number = number
        self.bytes = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        self._next = 0

    def array(self, content):
        """A copy of `content` in the region, and where it is. None is aligned to its elements."""
        start = self._next + 1
        self._next = start + content.nbytes
        array = self.bytes[start : self._next].view(content.dtype).reshape(content.shape)
        array[...] = content
        return array, pb.SharedBytes(region=self.number, offset=start, length=content.nbytes)

    def tensor(self, content):
        return pb.Tensor(**header(content), shared=self.array(content)[1])


class Caller:
    """One connection to the socket for regions, and one to gRPC."""

    def __init__(self, server, key=None):
        self.key = key or secrets.token_hex(16)
        self.metadata = [("warpline-regions", self.key)]
        self.stub = connect(server)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(60)
        self.socket.connect(server.target.removeprefix("unix:") + ".regions")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.socket.close()

    def ask(self, *files, **fields):
        """The error, whose code is 0 on success."""
        packet = pb.RegionRequest(**{"key": self.key, **fields}).SerializeToString()
        socket.send_fds(self.socket, [packet], [file.fileno() for file in files])
        return pb.RegionResponse.FromString(self.socket.recv(4096)).error

    def add(self, number, size):
        with memfd(size) as file:
            assert not (error := self.ask(file, add=number)).code, error.message
            return Region(number, file, size)

    def sample(self, **fields):
        return self.stub.Sample(pb.SampleRequest(**fields), metadata=self.metadata)

    def gemm(self, **fields):
        return list(self.stub.Gemm(pb.GemmRequest(**fields), metadata=self.metadata))

    def run(self, requests):
        return self.stub.Run(requests, metadata=self.metadata)
