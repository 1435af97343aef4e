import json

import pytest

from ttp.errors import UsageError
from ttp.storage import checkpoints


def stage(directory, step, content=b"state"):
    staging = checkpoints.staging_path(directory, step, 1)
    staging.mkdir()
    (staging / "data").write_bytes(content)
    checkpoints.seal(staging, step, 4, "")
    return staging


def publish(directory, step, content=b"state"):
    final = checkpoints.final_path(directory, step)
    checkpoints.publish(stage(directory, step, content), final)
    return final


def test_only_whole_published_checkpoints_are_resumed(tmp_path):
    good, cut = publish(tmp_path, 9), publish(tmp_path, 10)
    (cut / "data").write_bytes(b"st")
    stage(tmp_path, 11)
    assert checkpoints.newest(tmp_path) == (checkpoints.Checkpoint(good, 9, 4, ""), [cut])


def test_saving_a_step_again_replaces_only_a_damaged_copy(tmp_path):
    final = publish(tmp_path, 3, b"first")
    publish(tmp_path, 3, b"second")
    assert (final / "data").read_bytes() == b"first"
    (final / "data").unlink()
    publish(tmp_path, 3, b"third")
    assert (final / "data").read_bytes() == b"third"
    assert list(tmp_path.iterdir()) == [final]


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    (publish(tmp_path, 3) / checkpoints.MANIFEST).write_text(json.dumps({"format": checkpoints.FORMAT + 1}))
    with pytest.raises(UsageError, match="Upgrade ttp"):
        checkpoints.newest(tmp_path)
