"""What this machine is called. `collect host` and the doctor that tries its sources must agree."""

import socket
from typing import NamedTuple

from hoplens_collectors.telemetry.nodes import NodeNames, is_address
from hoplens_schemas.site import Site


class HostNames(NamedTuple):
    node: str
    scheduler: str
    """Slurm and Kubernetes know it by a name, even if --node is an address."""


def host_names(site: Site, flag: str | None) -> HostNames:
    """`flag` is the value of --node."""
    hostname = socket.gethostname()
    return HostNames(
        NodeNames(site).resolve(flag or hostname), flag if flag and not is_address(flag) else hostname
    )
