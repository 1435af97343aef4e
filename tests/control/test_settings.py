import pytest
from processes import ROOT

from ttp.controller.settings import load_settings
from ttp.core.policy import Budget
from ttp.errors import UsageError


def test_flags_override_the_environment_which_overrides_the_file(tmp_path, monkeypatch):
    file = tmp_path / "ttp.toml"
    file.write_text('run_dir = "x"\nworld-size = 2\nphase_timeout = 1\nreplacement_timeout = 1\n')
    monkeypatch.setenv("TTP_PHASE_TIMEOUT", "2")
    monkeypatch.setenv("TTP_REPLACEMENT_TIMEOUT", "2")
    monkeypatch.setenv("TTP_STRATEGIES", "retry, save")
    settings = load_settings(file, replacement_timeout="3", listen=None)
    assert (settings.world_size, settings.phase_timeout, settings.replacement_timeout) == (2, 2, 3)
    assert settings.strategies == ("retry", "save")


def test_the_sample_file_loads_however_an_editor_saved_it(tmp_path):
    sample = ROOT / "deploy" / "ttp-controller.toml"
    windows = tmp_path / "windows.toml"
    windows.write_bytes(sample.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_settings(windows).model_dump() == load_settings(sample).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "world_size is not set. Set --world-size, TTP_WORLD_SIZE"),
        (b"world_size = 0", "world_size=0 is not valid"),
        (b"world_size = 1000000000", "less than or equal to 131072"),
        (b"world_size = 2\nphase_timeout = nan", "phase_timeout=nan is not valid"),
        (b"world_size = 2\nwrold = 1", "wrold is not a setting. Use one of"),
        (b'world_size = 2\nstrategies = "retry,magic"', "choose one or more of retry, replace, shrink, reload, save"),
        (b'world_size = 2\nlisten = "29400"', "HOST:PORT"),
        (b"world_size = 2\nsilence_timeout = 2", "Give at least 3"),
        (b"world_size = 2\nheartbeat_interval = 2", "Give at least 6"),
        (b'world_size = 2\ncheckpoint_every = "soon"', "a time such as 90s"),
        (b"world_size = 2\ncheckpoint_every = -1", "a number of steps"),
        (b'world_size = 2\nfailure_budget = "3/week"', "such as 10/1h"),
        (b"world_size: 2", "not valid TOML"),
        ("world_size = 2".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_bad_settings_name_cause_and_remedy(tmp_path, content, message):
    (tmp_path / "ttp.toml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_settings(tmp_path / "ttp.toml", run_dir=tmp_path, world_size=None)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {"checkpoint_s": 600, "checkpoint_steps": 0, "budget": None, "checksum_every": 0, "hang_timeout_s": None}),
        ({"checkpoint_every": 500}, {"checkpoint_s": 0, "checkpoint_steps": 500}),
        ({"checkpoint_every": "1.5 h"}, {"checkpoint_s": 5400, "checkpoint_steps": 0}),
        ({"checkpoint_every": "0", "checksum_every": "0"}, {"checkpointing": False, "checksum_every": None}),
        ({"hang_timeout": "5m"}, {"hang_timeout_s": 300}),
        ({"failure_budget": "10/h"}, {"budget": Budget(10, 3600)}),
        ({"failure_budget": "25%/30m"}, {"budget": Budget(2, 1800)}),
        ({"failure_budget": 3}, {"budget": Budget(3, float("inf"))}),
    ],
)
def test_intervals_and_budgets(tmp_path, flags, expected):
    policy = load_settings(run_dir=tmp_path, world_size=8, **flags).policy()
    assert {name: getattr(policy, name) for name in expected} == expected
