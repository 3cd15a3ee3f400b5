"""The values that a site file and the flags spell as text: endpoints, networks and rates."""

import ipaddress
import math
import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, PlainValidator

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_RATE = re.compile(r"(\d+(?:\.\d+)?)\s*([kKmMgGtT]?)(?i:bit|bit/s|bits/s)?")
_RATE_SHORT = re.compile(r"(\d+(?:\.\d+)?)\s*([kKmMgGtT]?)(?:bps|b/s|bE)")
_MULTIPLIERS = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_LEAST_RATE_BPS = 1_000


class Section(BaseModel):
    """A table of the site file. An unknown key is an error, since it is usually a typing mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def parse_network(text: object) -> Network:
    if isinstance(text, Network):
        return text
    try:
        if isinstance(text, str):
            return ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        pass
    raise ValueError(f"expected an IP address or network such as 10.0.2.5 or 10.0.2.0/24, got {text!r}")


@dataclass(frozen=True)
class Endpoint:
    """An address or network, with or without a port. No network means any address."""

    network: Network | None
    port: int | None

    @classmethod
    def parse(cls, text: object) -> "Endpoint":
        if isinstance(text, Endpoint):
            return text
        problem = ValueError(
            "expected an IP address with an optional port, such as 10.0.2.5:8000, 10.0.2.0/24, "
            f"[fd00::5]:8000 or :8000, got {text!r}"
        )
        if not isinstance(text, str):
            raise problem
        host, port = text.strip(), None
        if parts := re.fullmatch(r"\[(.+)\](?::(.*))?", host) or re.fullmatch(r"([^:]*):([^:]*)", host):
            host, port = parts.groups()
        if port is not None and not (port.isascii() and port.isdigit() and 0 < int(port) < 65536):
            raise problem
        try:
            network = None if port and host in ("", "*") else parse_network(host)
        except ValueError:
            raise problem from None
        return cls(network, int(port) if port else None)

    def holds(self, address: Address, port: int) -> bool:
        return (self.network is None or address in self.network) and self.port in (None, port)

    @property
    def specificity(self) -> tuple[int, bool]:
        """Of two endpoints that hold an address, the greater wins."""
        return (self.network.prefixlen if self.network else -1, self.port is not None)

    def __str__(self) -> str:
        host = ""
        if self.network is not None:
            host = str(self.network.network_address if self.network.num_addresses == 1 else self.network)
        return host if self.port is None else join_endpoint(host, self.port)


def join_endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def parse_rate(text: object) -> float:
    """Bits per second from `100Gbit`, `25 Gbps`, `400G` or a number."""
    rate = math.nan
    if isinstance(text, int | float):
        rate = float(text)
    elif isinstance(text, str) and (
        parts := _RATE.fullmatch(text.strip()) or _RATE_SHORT.fullmatch(text.strip())
    ):
        rate = float(parts[1]) * _MULTIPLIERS[parts[2].lower()]
    if not _LEAST_RATE_BPS <= rate < math.inf:
        raise ValueError(f"expected a rate in bits per second, such as 100Gbit or 800Mbit, got {text!r}")
    return rate


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_names(value: object) -> object:
    values = [value] if isinstance(value, str | int) else value
    return [str(v) if type(v) is int else v for v in values] if isinstance(values, list) else values


EndpointValue = Annotated[Endpoint, PlainValidator(Endpoint.parse), PlainSerializer(str)]
Endpoints = Annotated[tuple[EndpointValue, ...], BeforeValidator(_as_list)]
NetworkValue = Annotated[Network, PlainValidator(parse_network), PlainSerializer(str)]
Networks = Annotated[tuple[NetworkValue, ...], BeforeValidator(_as_list)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]
Rate = Annotated[float, PlainValidator(parse_rate)]
