"""The ledger, as it is stored and as another controller reads it."""

import pytest
from cluster import Cluster
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ttp
from ttp.core import ledger
from ttp.core.council import has_majority
from ttp.core.messages import Entry, Note, NoteKind, Stamp
from ttp.storage import checkpoints
from ttp.storage.journal import Journal


def update(index, term=1):
    since = Stamp(term, index - 1) if index > 1 else None
    return Note(
        NoteKind.UPDATE, "a:1/1", "run", term, Stamp(term, index), since=since, entries=(Entry("k", b"v" * index),)
    )


def written(directory, count=3):
    journal = Journal(directory)
    for index in range(1, count + 1):
        journal.append(update(index), durably=False)
    (path,) = directory.iterdir()
    return journal, path


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 700), st.none() | st.integers(1, 255))
def test_a_journal_that_is_cut_short_or_damaged_never_gives_a_wrong_update(tmp_path, place, flip):
    journal, path = written(tmp_path / "journal")
    data = bytearray(path.read_bytes())
    place %= len(data)
    if flip:
        data[place] ^= flip
    path.write_bytes(data if flip else data[:place])
    try:
        read = list(journal.read("run"))
    except ttp.UsageError as error:
        assert flip and str(path) in str(error)
    else:
        assert read == [update(index) for index in range(1, len(read) + 1)]


def test_a_deposed_leader_does_not_disturb_its_successors_journal(tmp_path):
    deposed, _ = written(tmp_path)
    Journal(tmp_path).append(update(1, term=2), durably=True)
    deposed.append(update(4), durably=False)
    deposed.append(update(1), durably=False)
    assert list(Journal(tmp_path).read("run")) == [update(1, term=2)]


def test_the_ledger_holds_a_job_in_mid_recovery():
    cluster = Cluster(can_shrink=True)
    cluster.kill(1)
    cluster.settle(until=lambda: cluster.job.status().detail.count("restore"))
    state, situation = cluster.job.state, cluster.job.situation()
    restored, same = ledger.restore(ledger.changes(state, situation))
    assert (same, same.recovery.phase) == (situation, "restore")
    assert vars(restored) | {"nodes": None} == vars(state) | {"nodes": None}


@given(st.integers(1, 7), st.data())
def test_exactly_one_of_two_sides_has_the_majority(count, data):
    voters = [f"{number}" for number in range(count)]
    side = data.draw(st.sets(st.sampled_from(voters)))
    assert has_majority(voters, side) != has_majority(voters, set(voters) - side)


def test_resuming_takes_the_newest_whole_checkpoint_of_any_side(tmp_path):
    for side, step in (("", 5), ("term-2-aa", 7), ("term-3-bb", 6), ("term-10-cc", 9)):
        path = checkpoints.final_path(tmp_path / side, step)
        path.mkdir(parents=True)
        (path / "state").write_text(side)
        checkpoints.seal(path, step, 4, "")
    (path / "state").write_text("damaged")
    found, (problem,) = checkpoints.gather(tmp_path, 5)
    assert (found.step, "term-10-cc" in problem) == (7, True)
    assert (checkpoints.newest(tmp_path)[0].path / "state").read_text() == "term-2-aa"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["step-000000005", "step-000000007", "term-10-cc"]


def test_a_journal_from_a_newer_release_is_refused(tmp_path):
    journal, path = written(tmp_path)
    path.write_bytes(path.read_bytes().replace(b"ttp-jrnl\x01", b"ttp-jrnl\x02"))
    with pytest.raises(ttp.UsageError, match="Upgrade ttp"):
        list(journal.read("run"))
