"""The real recording that ships in the package."""

from pathlib import Path

RECORDING = Path(__file__).parent / "recording"
SITE_FILE = RECORDING / "site.toml"
TAPS = {tap: str(RECORDING / f"{tap}.pcap.zst") for tap in ("edge", "cluster", "storage")}

DESCRIPTION = (
    "A real recording: 32 chat requests to llama.cpp over TLS, read without keys at three taps.\n"
    "Half way through, the KV-cache store begins to answer 300 ms late.\n"
)
