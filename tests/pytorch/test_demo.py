from processes import BIN, Command


def test_the_demo_survives_both_faults_with_the_weights_of_plain_ddp(tmp_path):
    with Command(tmp_path, BIN / "ttp", "demo") as command:
        result = command.finish()
    assert result.code == 0
    assert "rank 1 was killed by SIGKILL" in result.output
    assert "rank 2 raised StateLost: uncorrectable memory error" in result.output
    assert "identical, bit for bit" in result.output
