"""What a client got, and which of those outcomes are failures. All that counts errors reads this."""

from typing import Final

FAILED: Final[dict[str, bool | None]] = {
    "ok": False,
    "client_error": False,
    "client_left": False,
    "rejected": True,
    "server_error": True,
    "cut_off": True,
    "refused": True,
    "timeout": True,
    "unknown": None,
}
