"""Real schedulers and monitors. `make test-clusters` runs these in a network namespace that has only loopback."""

import contextlib
import os
import re
import sys
import zipfile

import psutil
import pytest
from filelock import FileLock
from processes import SCRIPTS, Command
from submitting import Workplace

MODEL = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
"""


@pytest.fixture(autouse=True, scope="session")
def nothing_but_loopback():
    """Ray asks cloud metadata addresses who it is, and Chromium calls home."""
    if [name for name, stats in psutil.net_if_stats().items() if stats.isup] != ["lo"]:
        pytest.fail("these tests need a network namespace of their own. Run `make test-clusters`", pytrace=False)


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A directory for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def model_zip(common):
    with FileLock(common / "zip.lock"):
        if not (common / "model.zip").exists():
            with zipfile.ZipFile(common / "model.zip", "w") as archive:
                archive.writestr("shipped_model/__init__.py", MODEL)
    return common / "model.zip"


@pytest.fixture(scope="session")
def digest(common, model_zip):
    """Of plain DDP on two ranks, with no fault."""
    with FileLock(common / "digest.lock"), contextlib.ExitStack() as stack:
        if not (common / "digest").exists():
            env = {"PYTHONPATH": str(model_zip), "TEST_SIGNALS": str(common)}
            command = (sys.executable, "-u", SCRIPTS / "scheduled.py", "--plain")
            ranks = [stack.enter_context(Command(common, *command, env=env | {"RANK": rank})) for rank in "01"]
            ranks[0].process.wait()
            (common / "digest").write_text(re.search(r"digest (\w+)", ranks[0].output)[1])
    return (common / "digest").read_text()


@pytest.fixture
def place(tmp_path, model_zip):
    return Workplace(tmp_path, model_zip)
