"""The inference server of a recording. Its one argument is a JSON object of settings.

With `upstream` it relays a real llama-server. Without, no model runs: a timer paces the tokens, and they
are framed as vLLM, Triton or SGLang frame them, on the HTTP server that those use.
"""

import asyncio
import json
import random
import sys
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc
import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

SETTINGS = json.loads(sys.argv[1])
WORDS = (
    "the",
    " river",
    " slowly",
    " carries",
    " sand",
    ",",
    " and",
    " a",
    " delta",
    " grows",
    " outward",
    ".",
)
client = httpx.AsyncClient(timeout=60, trust_env=False)


def event(name: str, **fields: Any) -> bytes:
    chunk = {
        "id": name,
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": "paced",
        **fields,
    }
    return b"data: " + json.dumps(chunk, separators=(",", ":")).encode() + b"\n\n"


async def tokens(body: dict[str, Any]) -> AsyncIterator[str]:
    await asyncio.sleep(body["prefill_ms"] / 1000)
    began = time.monotonic()
    for number in range(body["max_tokens"]):
        await asyncio.sleep(began + number * SETTINGS["gap_ms"] / 1000 - time.monotonic())
        yield random.choice(WORDS)


async def paced(body: dict[str, Any]) -> AsyncIterator[bytes]:
    name = f"chatcmpl-{uuid.uuid4().hex}"

    def delta(**fields: str) -> bytes:
        return event(name, choices=[{"index": 0, "delta": fields, "logprobs": None, "finish_reason": None}])

    role = delta(role="assistant", content="")
    if body["framing"] == "triton":
        yield role
    async for word in tokens(body):
        if role and body["framing"] != "triton":
            yield role
        role = b""
        yield delta(content=word)
    yield event(name, choices=[], usage={"prompt_tokens": 20, "completion_tokens": body["max_tokens"]})
    yield b"data: [DONE]\n\n"


async def answer(body: dict[str, Any]) -> AsyncIterator[bytes]:
    if SETTINGS.get("store"):
        began = time.perf_counter()
        (await client.get(f"{SETTINGS['store']}/kv/{random.randrange(8)}")).raise_for_status()
        with open("fetches.jsonl", "a") as log:
            print(json.dumps([body["user"], (time.perf_counter() - began) * 1000]), file=log)
    if SETTINGS.get("upstream"):
        url = f"{SETTINGS['upstream']}/v1/chat/completions"
        async with client.stream("POST", url, json=body, headers={"Connection": "close"}) as response:
            async for data in response.aiter_raw():
                yield data
    else:
        async for data in paced(body):
            yield data


async def chat(request: Request) -> Response:
    body = await request.json()
    events = answer(body)
    # SGLang holds its headers back until there is output.
    first = [await anext(events)] if body["framing"] == "sglang" else []

    async def rest() -> AsyncIterator[bytes]:
        for data in first:
            yield data
        async for data in events:
            yield data

    return StreamingResponse(rest(), media_type="text/event-stream")


async def serve_grpc() -> None:
    async def generate(request: bytes, _: object) -> AsyncIterator[bytes]:
        async for word in tokens(json.loads(request)):
            yield word.encode()

    server = grpc.aio.server()
    methods = {"Generate": grpc.unary_stream_rpc_method_handler(generate)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("paced.Model", methods)])
    server.add_insecure_port(f"{SETTINGS['host']}:{SETTINGS['port']}")
    await server.start()
    await server.wait_for_termination()


if SETTINGS.get("grpc"):
    asyncio.run(serve_grpc())
else:
    keys = {"ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem"} if SETTINGS.get("tls") else {}
    app = Starlette(routes=[Route("/v1/chat/completions", chat, methods=["POST"])])
    uvicorn.run(
        app, host=SETTINGS["host"], port=SETTINGS["port"], log_level="warning", timeout_keep_alive=60, **keys
    )
