import pytest
from processes import run_ttp, write

from ttp.agent.preload import read
from ttp.agent.spec import Program


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("import json, numpy\nfrom torch import nn", ["json", "numpy", "torch"]),
        ("import os\nrank = os.environ['RANK']\nimport torch", ["os", "torch"]),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport torch", ["os"]),
        ("import sys\nsys.path.insert(0, 'vendor')\nimport psutil, torch", ["sys", "torch"]),
        ("from own import model\nimport ttp.torch", ["csv", "torch", "ttp.torch"]),
        ("import configure\nimport torch", ["os"]),
        ("import torch\n(", []),
    ],
)
def test_only_libraries_that_nothing_configures_are_imported_early(tmp_path, script, expected):
    write(tmp_path, "from . import data", "own/__init__.py")
    write(tmp_path, "import csv", "own/data.py")
    write(tmp_path, "import torch", "own/model.py")
    write(tmp_path, "import os\nos.environ.setdefault('A', 'b')", "configure.py")
    assert read(Program("script", str(write(tmp_path, script))))[0] == expected


def test_a_module_is_read_like_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "import csv", "space/tool/train.py")
    assert read(Program("module", "space.tool.train"))[0] == ["csv"]


def test_a_library_that_reads_the_rank_is_imported_by_each_rank(tmp_path):
    write(tmp_path, "import os; PID = os.getpid()", "site-packages/shareable.py")
    write(tmp_path, "import os; RANK = os.environ.get('RANK', 'none')", "site-packages/rank_aware.py")
    script = write(tmp_path, "import os, shareable, rank_aware; print(rank_aware.RANK, shareable.PID != os.getpid())")
    result = run_ttp(tmp_path, script, ranks=2, env={"PYTHONPATH": str(tmp_path / "site-packages")})
    assert {"0 True", "1 True"} <= set(result.output.splitlines())
