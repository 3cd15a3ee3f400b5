"""A replica without a model: a timer paces a batch of streams, framed as vLLM frames them.

Usage: engine.py SETTINGS_JSON. Its fault is whatever the file `settings["fault_file"]` names at the moment.
"""

import asyncio
import json
import random
import re
import sys
import time
import uuid
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

SETTINGS = json.loads(sys.argv[1])
WORDS = ("the", " river", " slowly", " carries", " sand", ",", " and", " a", " delta", " grows", " outward")
STEP_S, HELD_STEPS, FAULTY_SHARE = 0.026, {"text": 0, "think": 3, "tool": 13}, 0.3
running = 0


def fault():
    return Path(SETTINGS["fault_file"]).read_text()


def error(code, message):
    return {"error": {"message": message, "type": "EngineError", "param": None, "code": code}}


def event(data):
    return b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"


async def steps(count, prompt_tokens):
    """All streams of a replica get their tokens in the same steps."""
    global running
    running += 1
    try:
        await asyncio.sleep(0.02 + prompt_tokens / 8000)
        for _ in range(count):
            await asyncio.sleep(STEP_S - time.monotonic() % STEP_S)
            while fault() == "hung":
                await asyncio.sleep(0.25)
            yield random.choice(WORDS)
    finally:
        running -= 1


async def chunks(body, head, script, usage):
    def chunk(delta, finish=None):
        return event(
            head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]}
        )

    count, fails = 0, fault() == "errors" and random.random() < FAULTY_SHARE / 2
    async for word in steps(usage["completion_tokens"], usage["prompt_tokens"]):
        if fails:
            yield event(error(500, "The engine met an issue."))
            break
        if count == 0:
            yield chunk({"role": "assistant", "content": ""})
        if count >= HELD_STEPS[script]:
            call = {"tool_calls": [{"index": 0, "function": {"arguments": word}}]}
            yield chunk(
                {"tool": call, "think": {"reasoning_content": word}, "text": {"content": word}}[script]
            )
        count += 1
    else:
        yield chunk({"content": ""}, "stop")
        if "stream_options" in body:
            yield event(head | {"choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


async def chat(request):
    text = (await request.body()).decode()
    body, (script, tokens, tag) = json.loads(text), re.search(r"\[reply (\w+) (\d+)\] (\w+)", text).groups()
    print("saw", tag, time.time_ns(), flush=True)
    if (body.get("temperature") or 0) < 0 or (body.get("top_p") or 0) > 1 or body.get("max_tokens", 0) < 0:
        return JSONResponse(error(400, f"A sampling parameter is out of range: {sorted(body)}"), 400)
    if running >= SETTINGS["most_running"]:
        return JSONResponse(error(429, "The queue is full."), 429)
    if fault() == "errors" and random.random() < FAULTY_SHARE:
        return JSONResponse(error(503, "The engine is not ready."), 503)
    usage = {"prompt_tokens": len(text) // 4, "completion_tokens": int(tokens)}
    usage["total_tokens"] = sum(usage.values())
    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
    }
    head["model"] = SETTINGS["model"]
    if body.get("stream"):
        return StreamingResponse(chunks(body, head, script, usage), media_type="text/event-stream")
    content = "".join([word async for word in steps(int(tokens), usage["prompt_tokens"])])
    message = {"role": "assistant", "content": content, "refusal": None, "tool_calls": [], "reasoning": None}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop", "stop_reason": None}
    return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": usage})


async def about(_):
    model = SETTINGS["model"]
    names = {"model_path": model, "served_model_name": model, "model_id": model, "is_generation": True}
    return JSONResponse(names | {"object": "list", "data": [{"id": model, "object": "model"}]})


async def health(_):
    return PlainTextResponse("")


async def metrics(_):
    return PlainTextResponse(
        "".join(f'vllm:series_{n}{{model="paced"}} {random.random()}\n' for n in range(40))
    )


routes = [Route("/v1/chat/completions", chat, methods=["POST"]), Route("/metrics", metrics)]
routes += [Route(path, health) for path in ("/health", "/health_generate")]
routes += [
    Route(f"/{name}", about)
    for name in ("v1/models", "get_model_info", "model_info", "get_server_info", "server_info")
]
uvicorn.run(Starlette(routes=routes), log_level="warning", **SETTINGS["listen"])
