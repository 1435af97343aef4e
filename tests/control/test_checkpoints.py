import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttp.errors import DamagedCheckpoint, UsageError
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
    assert checkpoints.newest(tmp_path) == (
        checkpoints.Checkpoint(good, 9, 4, ""),
        [f"{cut}/data has 2 bytes, and should have 5"],
    )


def test_saving_a_step_again_replaces_only_a_damaged_copy(tmp_path):
    final = publish(tmp_path, 3, b"first")
    publish(tmp_path, 3, b"second")
    assert (final / "data").read_bytes() == b"first"
    (final / "data").unlink()
    publish(tmp_path, 3, b"third")
    assert (final / "data").read_bytes() == b"third"
    assert list(tmp_path.iterdir()) == [final]


def test_a_newer_format_is_refused_and_not_skipped(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        staging = stage(tmp_path, 3)
    staging.rename(checkpoints.final_path(tmp_path, 3))
    with pytest.raises(UsageError, match="Upgrade ttp"):
        checkpoints.newest(tmp_path)


@given(name=st.sampled_from(["data", checkpoints.MANIFEST]), place=st.floats(0, 0.999), bit=st.integers(0, 7))
def test_no_flipped_bit_goes_unnoticed(tmp_path_factory, name, place, bit):
    final = publish(tmp_path_factory.mktemp("run"), 3)
    content = bytearray((final / name).read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    (final / name).write_bytes(content)
    with pytest.raises(DamagedCheckpoint):
        checkpoints.verify(final)


def test_a_checkpoint_under_another_steps_name_is_skipped(tmp_path):
    publish(tmp_path, 3).rename(checkpoints.final_path(tmp_path, 4))
    assert checkpoints.newest(tmp_path)[0] is None


@pytest.mark.parametrize(
    ("keep", "damaged", "left"), [(1, [], [4]), (2, [], [3, 4]), (2, [3], [2, 4]), (1, [4], [3, 4])]
)
def test_pruning_counts_only_whole_checkpoints(tmp_path, keep, damaged, left):
    for step in (1, 2, 3, 4):
        final = publish(tmp_path, step)
        if step in damaged:
            (final / "data").unlink()
    (tmp_path / "step-best").mkdir()
    checkpoints.prune(tmp_path, 4, keep)
    assert checkpoints.steps(tmp_path) == left
    assert len(list(tmp_path.iterdir())) == len(left) + 1


def test_a_writer_that_wakes_late_leaves_newer_work_alone(tmp_path):
    old, new = stage(tmp_path, 5), stage(tmp_path, 20)
    final = publish(tmp_path, 10)
    checkpoints.remove_partial(tmp_path, before=checkpoints.staging_path(tmp_path, 6, 1))
    checkpoints.prune(tmp_path, 6, 1)
    assert (old.exists(), new.exists(), final.exists()) == (False, True, True)
