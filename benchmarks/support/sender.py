"""Puts a pcap file's frames on a link through sendmmsg, many in one call."""

import ctypes
import os
import socket
import time
from pathlib import Path

import numpy as np

from hoplens_collectors.packets.files import read_capture

_SOL_PACKET, _QDISC_BYPASS = 263, 20
_FILE_HEADER_BYTES, _RECORD_HEADER_BYTES = 24, 16
_BATCH = 256
# A 64-bit struct mmsghdr in words, and the places of msg_iov and msg_iovlen in it.
_MESSAGE_WORDS, _VECTOR, _VECTOR_LENGTH = 8, 2, 3


class Sender:
    def __init__(self, port: socket.socket, capture: Path) -> None:
        """`port` is a packet socket that is bound to the link."""
        self._port, self._content = port, np.fromfile(capture, np.uint8)
        port.setsockopt(_SOL_PACKET, _QDISC_BYPASS, 1)
        sizes = np.concatenate([block.index["captured"].astype(int) for block in read_capture(str(capture))])
        starts = _FILE_HEADER_BYTES + np.cumsum(sizes + _RECORD_HEADER_BYTES) - sizes
        self._vectors = np.column_stack([self._content.ctypes.data + starts, sizes])
        self.mean_frame_bytes = float(sizes.mean())

    def send(self, rate: float, seconds: float) -> tuple[int, float]:
        """From the first frame on, until that time or the file's end. Returns the frames and the seconds."""
        sendmmsg = ctypes.CDLL(None, use_errno=True).sendmmsg
        messages, batch = np.zeros((_BATCH, _MESSAGE_WORDS), np.int64), np.zeros((_BATCH, 2), np.int64)
        messages[:, _VECTOR] = batch.ctypes.data + np.arange(_BATCH) * batch.strides[0]
        messages[:, _VECTOR_LENGTH] = 1
        address = ctypes.c_void_p(messages.ctypes.data)
        sent, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds and sent + _BATCH <= len(self._vectors):
            if sent > rate * elapsed:
                time.sleep(sent / rate - elapsed)
            batch[:] = self._vectors[sent : sent + _BATCH]
            if (count := sendmmsg(self._port.fileno(), address, _BATCH, 0)) < 0:
                raise SystemExit(f"sendmmsg: {os.strerror(ctypes.get_errno())}")
            sent += count
        return sent, elapsed
