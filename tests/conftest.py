import pytest


@pytest.fixture
def store(tmp_path):
    """An empty embedded database. chDB opens one directory at a time in a process."""
    from hoplens_sql.store import Store

    with Store(tmp_path / "db") as opened:
        yield opened
