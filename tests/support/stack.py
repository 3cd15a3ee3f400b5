"""The real broker, ClickHouse behind its HTTP front, and worker processes, for tests and benchmarks."""

import contextlib
import itertools
import re
import signal
import sys
import time
import urllib.error
import urllib.request

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from hoplens.lab.broker import Broker
from hoplens.lab.database import Database
from hoplens.lab.process import Child
from hoplens_schemas.kafka import Kafka
from hoplens_sql.store import Store

PATIENCE_S = 240
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(condition, what, timeout=PATIENCE_S):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


class Command(Child):
    """A hoplens command in the background."""

    _numbers = itertools.count()

    def __init__(self, folder, *args, env=None, prefix=()):
        command = [*prefix, sys.executable, "-m", "hoplens", *map(str, args)]
        spool = {"HOPLENS_SPOOL_DIR": str(folder / "spool")}
        super().__init__(f"{args[0]}-{next(self._numbers)}", folder, command, spool | (env or {}))
        self.start()

    @property
    def output(self):
        return self.log.read_text()

    def finish(self, code=0):
        wait_for(lambda: not self.running, f"{self.name} to end")
        assert self.exit_code == code, self.output
        return self.output

    def get(self, path):
        """The status and text of /healthz or /metrics."""
        address = wait_for(
            lambda: self.alive() and re.search(r"are at (http://\S+)", self.output), "its port"
        )
        try:
            with _DIRECT.open(address[1] + path, timeout=PATIENCE_S) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, *labels):
        """The sum of the series that have all these texts among their labels."""
        series = re.findall(rf"(?m)^{name}(\{{.*\}})? (\S+)$", self.get("/metrics")[1])
        return sum(float(value) for found, value in series if all(label in found for label in labels))

    def alive(self):
        assert self.running, self.output
        return True

    def healthy(self):
        wait_for(lambda: self.alive() and self.get("/healthz")[0] == 200, f"{self.name} to be healthy")
        return self


class Stack:
    def __init__(self, folder, broker=None):
        self.folder = folder
        self.database = Database(folder)
        self.database.start()
        self.broker = broker or Broker(folder)
        self.broker.start()
        self.commands = []
        self.database.wait_ready()
        self.broker.wait_ready()
        self.kafka = self.broker.address
        self.env = {"HOPLENS_KAFKA": self.kafka, "HOPLENS_DB": self.database.url}
        self.store = Store(self.database.url)

    def run(self, *args, env=None, prefix=()):
        self.commands.append(Command(self.folder, *args, env=self.env | (env or {}), prefix=prefix))
        return self.commands[-1]

    def site(self, text="", **worker):
        """A site file with short waits, and whatever else `text` says."""
        settings = {"partitions": 2, "takeover_s": 4, "checkpoint_s": 1, "step_s": 0.3} | worker
        path = self.folder / f"site-{time.time_ns()}.toml"
        path.write_text(text + "\n[worker]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
        return path

    def count(self, view):
        return self.store.rows(f"SELECT count() AS n FROM {view}")[0]["n"]

    def admin(self):
        return Kafka(self.kafka).reach(PATIENCE_S)

    def produce(self, topic, *values, partition=0):
        settings = {"compression.type": "zstd", "message.max.bytes": 40_000_000}
        producer = Producer(Kafka(self.kafka).settings() | settings)
        errors = []
        for value in values:
            producer.produce(topic, value, partition=partition, on_delivery=lambda e, _: errors.append(e))
            assert producer.flush(PATIENCE_S) == 0
        assert not any(errors), errors

    def messages(self, topic):
        """All that a topic holds now."""
        consumer = Consumer(Kafka(self.kafka).settings() | {"group.id": "tests", "enable.auto.commit": False})

        def extent(number):
            # A new partition has no leader for a moment.
            with contextlib.suppress(KafkaException):
                return consumer.get_watermark_offsets(TopicPartition(topic, number), PATIENCE_S)

        found = []
        for number in consumer.list_topics(topic, PATIENCE_S).topics[topic].partitions:
            low, high = wait_for(lambda n=number: extent(n), "a leader")
            if high > low:
                consumer.assign([TopicPartition(topic, number, low)])
                found += consumer.consume(high - low, PATIENCE_S)
        consumer.close()
        return found

    def delete_topics(self, prefix="hoplens."):
        admin = self.admin()

        def gone():
            names = [name for name in admin.list_topics(timeout=PATIENCE_S).topics if name.startswith(prefix)]
            for deleted in admin.delete_topics(names).values() if names else ():
                try:
                    deleted.result()
                except KafkaException:
                    return False
            return not names

        wait_for(gone, "topics to go")

    def empty_tables(self):
        filled = "SELECT name FROM system.tables WHERE database = 'hoplens' AND total_rows > 0"
        for row in self.store.rows(filled + " AND name != 'schema_history'"):
            self.store.client.command(f"TRUNCATE TABLE {row['name']}")

    def end_commands(self):
        for command in self.commands:
            command.send(signal.SIGCONT)
            command.send(signal.SIGTERM)
        while self.commands:
            # A second SIGTERM would end a worker before it leaves its group, and the next would wait for it.
            self.commands.pop().stop(signal.SIGCONT)

    def reset(self):
        self.end_commands()
        for service in (self.broker, self.database):
            service.send(signal.SIGCONT)
            if not service.running:
                service.start()
                service.wait_ready()
        self.delete_topics()
        self.empty_tables()

    def close(self):
        self.end_commands()
        self.store.close()
        self.broker.stop(signal.SIGKILL)
        self.database.stop(signal.SIGKILL)
