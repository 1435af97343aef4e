import pytest
from chained import Chained


@pytest.fixture
def job(tmp_path, network):
    return Chained(tmp_path, network)
