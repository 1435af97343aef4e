"""Starts the training jobs that come with ttp."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

import click


def require_torch() -> None:
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("numpy")):
        raise click.ClickException("this command needs PyTorch and NumPy. Install them with: pip install torch numpy")


def start_python(module: Sequence[object], settings: Mapping[str, str] | None = None) -> "subprocess.Popen[str]":
    """The user's own settings are meant for other jobs, so they are left out."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TTP_", "PET_"))}
    environment = inherited | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | dict(settings or {})
    command = [sys.executable, "-P", "-m", *map(str, module)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
