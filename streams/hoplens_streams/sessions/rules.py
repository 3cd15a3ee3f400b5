"""Which sessions a site's rule covers."""

import fnmatch
import ipaddress
import re
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_schemas.site.values import Network
from hoplens_schemas.site.workloads import Rule
from hoplens_streams.sessions.measures import Measures

Mask = NDArray[np.bool_]


def matches(rule: Rule, measures: Measures, tags: pa.Table) -> Mask:
    """A condition on something unknown is not met."""
    result = np.ones(len(tags), bool)
    for name, bounds in rule.when.items():
        result &= measures[name] >= (-np.inf if bounds.min is None else bounds.min)
        result &= measures[name] <= (np.inf if bounds.max is None else bounds.max)
    for name, patterns in (
        ("service", rule.services),
        ("route", rule.routes),
        ("user_agent", rule.user_agents),
    ):
        if patterns:
            result &= like(tags[name], patterns)
    if rule.jobs:
        owners = pc.list_parent_indices(tags["jobs"]).to_numpy()
        result &= np.bincount(owners[like(pc.list_flatten(tags["jobs"]), rule.jobs)], minlength=len(tags)) > 0
    if rule.clients:
        result &= _where(tags["client_id"], lambda text: _within(text, rule.clients))
    return result


def like(column: pa.ChunkedArray, patterns: tuple[str, ...]) -> Mask:
    """Which texts match one of the wildcard patterns, in any letter case."""
    expression = _expression(patterns)
    return _where(column, lambda text: expression.match(text) is not None)


@cache
def _expression(patterns: tuple[str, ...]) -> re.Pattern[str]:
    # A bracket is literal, as in the service name [fd00::5]:8000.
    return re.compile("|".join(fnmatch.translate(p.replace("[", "[[]")) for p in patterns), re.IGNORECASE)


def _where(column: pa.ChunkedArray, test: Callable[[str], bool]) -> Mask:
    if not (texts := [text for text in column.unique().to_pylist() if text is not None and test(text)]):
        return np.zeros(len(column), bool)
    result: Mask = pc.is_in(column, pa.array(texts)).to_numpy(zero_copy_only=False)
    return result


def _within(text: str, networks: Sequence[Network]) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return any(address in network for network in networks)
