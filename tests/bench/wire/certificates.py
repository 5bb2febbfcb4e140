"""The files for mutual TLS, as a deployment makes them."""

import subprocess
from pathlib import Path

SERVER_NAME = "warpline"
# The channel option that makes a grpcio client on loopback expect that name.
EXPECT_SERVER_NAME = ("grpc.ssl_target_name_override", SERVER_NAME)


class Identity:
    """What one side of a connection holds."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ca, self.cert, self.key = folder / "ca.crt", folder / "tls.crt", folder / "tls.key"


def make(folder: Path) -> tuple[Identity, Identity]:
    """Gives the server's identity and the client's."""
    script = Path(__file__).parents[3] / "deploy/make-certificates.sh"
    subprocess.run([script, folder], check=True)
    return Identity(folder / "server"), Identity(folder / "client")
