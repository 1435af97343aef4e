from hypothesis import settings

import ttp  # noqa: F401  (configures gRPC before a test imports it)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="repeat the tests marked `repeats` as often as their field cases ask"
    )
