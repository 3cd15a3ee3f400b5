"""A real Triton server with one decoupled Python model, whose tokens a timer paces. Usage: as engine.py."""

import json
import re
import sys
import time

import numpy as np
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

SETTINGS = json.loads(sys.argv[1])
INSTANCES = 2


def generate(requests):
    text = requests[0]["text_input"][0].decode()
    tokens, tag = re.search(r"\[reply \w+ (\d+)\] (\w+)", text).groups()
    print("saw", tag, time.time_ns(), flush=True)
    time.sleep(0.02 + len(text) / 32_000)
    for number in range(int(tokens)):
        time.sleep(0.026)
        yield [{"text_output": np.array([b" word" * (1 + number % 3)], object)}]


listen = SETTINGS["listen"]
config = TritonConfig(
    http_address=listen["host"], http_port=listen["port"], allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    triton.bind(
        model_name=SETTINGS["model"],
        infer_func=[generate] * INSTANCES,
        inputs=[Tensor(name="text_input", dtype=bytes, shape=(1,))],
        outputs=[Tensor(name="text_output", dtype=bytes, shape=(1,))],
        config=ModelConfig(batching=False, decoupled=True),
    )
    print("ready", flush=True)
    triton.serve()
