"""What runs in the pods: `engine MODEL SLOWDOWN [ADDRESS]`, `shop`, or `client URL RATE`.

No model runs. An engine sleeps through one prefill at a time, for a span that follows the prompt's size, and
then paces its tokens. It frames them as vLLM does. SIGUSR1 triples its prefill time, or undoes that.
"""

import asyncio
import contextlib
import json
import random
import signal
import sys
import time

import aiohttp
from aiohttp import web

TOKENS = 4
MODELS = ("llama", "llama", "llama", "coder")


def event(model, **delta):
    chunk = {"object": "chat.completion.chunk", "model": model, "choices": [{"index": 0, "delta": delta}]}
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode()


def engine(model, slowdown, address=None):
    prefill, running, factors = asyncio.Lock(), set(), [float(slowdown), 3 * float(slowdown)]
    signal.signal(signal.SIGUSR1, lambda *_: factors.reverse())

    async def chat(request):
        size = len(await request.read())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        running.add(id(request))
        async with prefill:
            await asyncio.sleep((0.06 + size / 10_000) * factors[0] * random.lognormvariate(0, 0.05))
        await response.write(event(model, role="assistant", content=""))
        for _ in range(TOKENS):
            await response.write(event(model, content=" word"))
            await asyncio.sleep(0.025)
        await response.write_eof(b"data: [DONE]\n\n")
        running.discard(id(request))
        return response

    async def metrics(_):
        values = {"num_requests_running": len(running), "kv_cache_usage_perc": 0.1 * float(slowdown)}
        return web.Response(
            text="".join(f'vllm:{k}{{model_name="{model}"}} {v}\n' for k, v in values.items())
        )

    serve(web.post("/v1/chat/completions", chat), web.get("/metrics", metrics), address=address)


def shop():
    """A site that shares the gateway, and has nothing to do with inference."""

    async def page(_):
        await asyncio.sleep(0.01)
        return web.Response(text="<p>" * 100, content_type="text/html")

    serve(web.get("/products", page))


def serve(*routes, address=None):
    app = web.Application()
    app.add_routes(routes)
    web.run_app(app, host=address, port=8000, print=None, access_log=None)


async def client(url, rate):
    """Prints its own record of each chat request."""

    async def ask(model):
        body = {"model": model, "stream": True, "messages": [{"content": "x" * random.randrange(200, 2500)}]}
        began, first = time.time_ns(), None
        async with session.post(f"{url}/v1/chat/completions", json=body, headers={"X-Model": model}) as reply:
            async for line in reply.content:
                first = first or (b"word" in line and time.time_ns())
        row = {
            "start_ns": began,
            "model": model,
            "replica": reply.headers.get("X-Pod"),
            "status": reply.status,
        }
        print(json.dumps(row | {"ttft_ms": first and round((first - began) / 1e6, 1)}), flush=True)

    async def browse():
        async with session.get(f"{url}/products") as reply:
            await reply.read()

    async def send():
        with contextlib.suppress(aiohttp.ClientError):
            await (browse() if random.random() < 0.05 else ask(random.choice(MODELS)))

    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(random.expovariate(float(rate)))
            tasks.create_task(send())


if __name__ == "__main__":
    program, *arguments = sys.argv[1:]
    if program == "client":
        asyncio.run(client(*arguments))
    else:
        {"engine": engine, "shop": shop}[program](*arguments)
