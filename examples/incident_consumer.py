"""Prints each change of each incident once. Needs only confluent-kafka, and HOPLENS_KAFKA=HOST:PORT."""

import json
import os

from confluent_kafka import Consumer

settings = {"group.id": "incident-example", "auto.offset.reset": "earliest"}
consumer = Consumer(settings | {"bootstrap.servers": os.environ["HOPLENS_KAFKA"]})
consumer.subscribe(["hoplens.incidents"])
revisions = {}
try:
    while True:
        message = consumer.poll(1)
        if message is None or message.error():
            continue
        incident = json.loads(message.value())
        # A worker that recovers sends some changes again.
        if incident["revision"] > revisions.get(incident["id"], 0):
            revisions[incident["id"]] = incident["revision"]
            print(incident["id"], incident["state"], incident["cause"], incident["summary"], flush=True)
except KeyboardInterrupt:
    consumer.close()
