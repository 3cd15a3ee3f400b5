"""A TUN device that gives its packets back late while the file `fault` exists.

Arguments: NAME MILLISECONDS.
"""

import asyncio
import fcntl
import os
import struct
import sys

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


async def main(name: str, delay_s: float) -> None:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    loop = asyncio.get_running_loop()

    def hold() -> None:
        loop.call_later(delay_s if os.path.exists("fault") else 0, os.write, device, os.read(device, 65536))

    loop.add_reader(device, hold)
    print("ready", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], float(sys.argv[2]) / 1000))
