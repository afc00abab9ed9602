import pytest

from support.mindinsight import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("mindinsight"))
    yield started
    started.kill()


@pytest.fixture
def doomed_server(tmp_path):
    started = Server(tmp_path / "mindinsight")
    yield started
    started.kill()
