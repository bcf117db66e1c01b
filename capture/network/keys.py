"""CurveZMQ keys: the master's key file, and one credentials file for each node."""

import logging
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

import zmq
from pydantic import AfterValidator, Field

from capture.json_model import JsonFileModel
from polarrig.errors import PolarrigError
from polarrig.settings.capture import DeviceName

logger = logging.getLogger(__name__)

CurveKey = Annotated[str, Field(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]
"""A 32-byte key in ZeroMQ's Z85 encoding."""


def _validate_address(address: str) -> str:
    match = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*:([0-9]{1,5})", address)
    if not match or not 0 < int(match[1]) < 2**16:
        raise ValueError(
            f"invalid address {address!r}; expected HOST:PORT, with a host name or an IPv4 "
            "address and a port from 1 to 65535"
        )
    return address


class NodeCredentials(JsonFileModel):
    """A node's key file, which is all that a capture PC needs to join the rig."""

    version: Literal[1] = 1
    node: DeviceName
    master: Annotated[str, AfterValidator(_validate_address)]
    """The master's address, as HOST:PORT."""
    master_public_key: CurveKey
    secret_key: CurveKey = Field(repr=False)


class MasterKeys(JsonFileModel):
    """The master's secret key, and the public keys of the nodes that it accepts."""

    version: Literal[1] = 1
    secret_key: CurveKey = Field(repr=False)
    nodes: dict[DeviceName, CurveKey] = Field(default_factory=dict)
    """Public keys by node name."""

    @classmethod
    def from_directory(cls, directory: Path, nodes: Iterable[str]) -> Self:
        """Load the keys of a study or of a simulated rig.

        Args:
            directory: The parent of the `keys` directory.
            nodes: The names of the nodes that must have a key.

        Raises:
            PolarrigError: If there is no key file, or it lacks one of `nodes`.
        """
        path = _get_master_keys_path(directory)
        keys = cls.load(path) if path.exists() else None
        missing_nodes = [node for node in nodes if not keys or node not in keys.nodes]
        if missing_nodes or not keys:
            raise PolarrigError(
                f"There are no keys for {', '.join(missing_nodes)} in {path.parent}. "
                "Run `polarrig init` on the study."
            )
        return keys


def _get_master_keys_path(directory: Path) -> Path:
    return directory / "keys" / "master.json"


def get_credentials_path(directory: Path, node: str) -> Path:
    """Return the path of the key file of `node` in the study or simulated rig at `directory`."""
    return directory / "keys" / "nodes" / f"{node}.json"


def derive_public_key(secret_key: str) -> str:
    """Return the public key of `secret_key`. Both are in Z85."""
    return zmq.curve_public(secret_key.encode()).decode()


def _generate_secret_key() -> str:
    return zmq.curve_keypair()[1].decode()


def generate_keys(
    directory: Path, nodes: Iterable[str], port: int, host: str | None = None
) -> None:
    """Generate the missing keys, and update the master's address in each node's key file.

    Keys that nodes already hold stay valid.

    Args:
        directory: The parent of the `keys` directory.
        nodes: The names of the nodes that need a key.
        port: The master's TCP port.
        host: The master's host name or IPv4 address. By default, an existing key file keeps its
            host, and a new one gets this PC's host name.

    Raises:
        PolarrigError: If `host` is not a host name or an IPv4 address.
    """
    if host and ":" in host:
        raise PolarrigError(
            f"--master {host} must be only a host name or an IPv4 address. "
            "Set the port with `port` under [capture] in study.toml."
        )
    master_path = _get_master_keys_path(directory)
    master_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (master_path.parent / ".gitignore").write_text("*\n")
    if master_path.exists():
        master_keys = MasterKeys.load(master_path)
    else:
        master_keys = MasterKeys(secret_key=_generate_secret_key())
    for node in nodes:
        path = get_credentials_path(directory, node)
        existing = NodeCredentials.load(path) if path.exists() else None
        is_registered = node in master_keys.nodes
        if is_registered and existing is None:
            continue  # The key file was moved to the node's PC instead of copied.
        master_host = host or (
            existing.master.partition(":")[0] if existing else socket.gethostname()
        )
        secret_key = existing.secret_key if existing and is_registered else _generate_secret_key()
        fields = {
            "node": node,
            "master": f"{master_host}:{port}",
            "master_public_key": derive_public_key(master_keys.secret_key),
            "secret_key": secret_key,
        }
        NodeCredentials.from_dict(fields, "--master").save(path)
        master_keys.nodes[node] = derive_public_key(secret_key)
        logger.info("Wrote the key file of node %s to %s", node, path)
    master_keys.save(master_path)
