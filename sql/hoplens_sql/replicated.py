"""The schema for a replicated ClickHouse cluster: one shard, in a database with the Replicated engine."""

import re

from hoplens_sql.ddl import DATABASE, quote

_ENGINE = re.compile(r"\bENGINE = (?!Replicated)(\w*MergeTree)\b")


def create_database(cluster: str) -> str:
    return (
        f"CREATE DATABASE IF NOT EXISTS {DATABASE} ON CLUSTER {quote(cluster)}\n"
        f"ENGINE = Replicated('/clickhouse/databases/{DATABASE}', 'all', '{{replica}}')"
    )


def replicated(statement: str) -> str:
    """The same statement, for tables whose rows every replica holds."""
    statement = _ENGINE.sub(r"ENGINE = Replicated\1", statement)
    return statement.replace("non_replicated_deduplication_window", "replicated_deduplication_window")
