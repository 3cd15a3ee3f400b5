"""One HTTP request to the server that a rule names, and what its failure means for the action."""

from collections.abc import Mapping

from hoplens.mitigate.policy import Remote
from hoplens.mitigate.targets.base import TargetError
from hoplens_collectors import http_client

_TRANSIENT = (408, 409, 425, 429)


def request(
    server: Remote,
    timeout_s: float,
    method: str,
    path: str = "",
    body: bytes | None = None,
    headers: Mapping[str, str] = {},
) -> bytes:
    """The body of a 2xx answer."""
    writes, headers = method != "GET", {"Content-Type": "application/json", **headers}
    try:
        return http_client.request(server, timeout_s, method, path, body, headers)
    except http_client.StatusError as error:
        retry = error.status >= 500 or error.status in _TRANSIENT
        in_doubt = writes and error.status == 504
        raise TargetError(str(error), retry=retry, in_doubt=in_doubt, status=error.status) from error
    except OSError as error:
        raise TargetError(str(error), in_doubt=writes and isinstance(error, http_client.HttpError)) from error
