from processes import SCRIPTS, run_ttp


def test_collectives_subgroups_and_meshes_work_before_and_after_a_replacement(tmp_path):
    result = run_ttp(tmp_path, SCRIPTS / "collectives.py")
    assert (result.code, result.output.count("counted 6")) == (0, 4)
    assert [incident["cause"] for incident in result.incidents] == ["rank 1 was killed by SIGKILL"]
