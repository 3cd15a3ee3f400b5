"""The worker's peer: a Faust agent that only decodes one JSON record per message.

python -m benchmarks.support.json_agent KAFKA TOPIC COUNT prints its records per CPU-second, start-up aside.
"""

import asyncio
import os
import sys
import time
from typing import Any

import faust

WARM_UP = 2000


async def _consume(kafka: str, topic: str, count: int) -> None:
    app = faust.App(
        f"peer-{time.time_ns()}",
        broker=f"kafka://{kafka}",
        value_serializer="json",
        consumer_auto_offset_reset="earliest",
        topic_disable_leader=True,
        web_enabled=False,
        loop=asyncio.get_running_loop(),
    )
    app._create_directories = lambda: None

    async def agent(stream: Any) -> None:
        seen, began_s = 0, 0.0
        async for _ in stream:
            seen += 1
            if seen == WARM_UP:
                began_s = time.process_time()
            elif seen == count:
                print((count - WARM_UP) / (time.process_time() - began_s), flush=True)
                os._exit(0)

    app.agent(app.topic(topic))(agent)
    await app.start()
    await app.wait_until_stopped()


if __name__ == "__main__":
    asyncio.run(_consume(sys.argv[1], sys.argv[2], int(sys.argv[3])))
