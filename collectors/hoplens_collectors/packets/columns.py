"""What the makers of all records' columns share."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_collectors.packets import text
from hoplens_schemas.clock import MILLISECOND

Rows = NDArray[np.void]
Columns = dict[str, Any]


def only(values: NDArray[Any], known: NDArray[np.bool_]) -> pa.Array:
    return pa.array(values.copy(), mask=~known)


def milliseconds(nanoseconds: NDArray[Any]) -> NDArray[np.float64]:
    return np.where(nanoseconds > 0, nanoseconds / MILLISECOND, np.nan)


def ends(rows: NDArray[Any]) -> Columns:
    return {
        "client_ip": text.addresses(rows["client"]),
        "client_port": rows["client_port"],
        "server_ip": text.addresses(rows["server"]),
        "server_port": rows["server_port"],
    }
