import pytest

from tests.support import needs


@pytest.fixture(scope="session")
def shared_stack(tmp_path_factory):
    from tests.support.stack import Stack

    needs.program("java")
    needs.program("mvn")
    running = Stack(tmp_path_factory.mktemp("stack"))
    yield running
    running.close()


@pytest.fixture
def stack(shared_stack, monkeypatch, tmp_path):
    """The real broker without topics, and the database without rows."""
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path / "spool"))
    shared_stack.reset()
    shared_stack.folder = tmp_path
    yield shared_stack
    for command in shared_stack.commands:
        print(f"--- {command.name}\n{command.output}")
    shared_stack.end_commands()
