"""The guides' examples that name Kafka or a ClickHouse server, against this test's own."""

import pytest

from tests.support import guides

_SERVICES = ("worker", "mitigate", "collect host")


@pytest.mark.parametrize(
    "page", [page for page in guides.PAGES if guides.to_run(page, live=True)], ids=lambda page: page.stem
)
def test_examples_run(page, stack, tmp_path, monkeypatch):
    guides.furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    for block in guides.to_run(page, live=True):
        for program, *words in block.commands():
            assert program == "hoplens"
            words = [
                guides.CLICKHOUSE.sub(stack.database.url, guides.KAFKA.sub(stack.kafka, w)) for w in words
            ]
            command = stack.run(*words)
            if " ".join(words).startswith(_SERVICES) and not {"--check", "--count"} & set(words):
                command.healthy().stop()
            command.finish()
