from collections import defaultdict

import pytest
from hosts import Network
from hypothesis import settings

import ttp  # noqa: F401  (configures gRPC before a test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough",
        action="store_true",
        help="run the tests marked `thorough`, and those marked `repeats` at full length",
    )
    parser.addoption("--one-each", action="store_true", help="run one case of each test that has only `thorough` ones")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-each"):
        cases = defaultdict(list)
        for item in items:
            cases[item.nodeid.partition("[")[0]].append(item)
        items[:] = [each[0] for each in cases.values() if all(case.get_closest_marker("thorough") for case in each)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not any(map(item.config.getoption, ("--thorough", "--one-each"))):
        pytest.skip("runs in `make test-thorough`")


@pytest.fixture
def network():
    hosts = Network()
    yield hosts
    hosts.close()
