import pytest


@pytest.fixture(params=["ops", "modules"])
def level(request, monkeypatch):
    """Runs a test once at each level of the PyTorch recorder."""
    monkeypatch.setenv("STEPTAPE_LEVEL", request.param)
    return request.param
