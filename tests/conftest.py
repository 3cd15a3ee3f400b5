import pytest


@pytest.fixture
def store(tmp_path):
    """An empty embedded database. chDB opens one directory at a time in a process."""
    from hoplens_sql.store import Store

    with Store(tmp_path / "db") as opened:
        yield opened


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that share a broker stay in one process."""
    for item in items:
        if item.path.parent.name == "live":
            item.add_marker(pytest.mark.xdist_group("live"))
