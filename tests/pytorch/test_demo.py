from processes import BIN, ROOT, Command, run_ttp


def test_the_demo_survives_both_faults_with_the_weights_of_plain_ddp(tmp_path):
    with Command(tmp_path, BIN / "ttp", "demo") as command:
        result = command.finish()
    assert result.code == 0
    assert "rank 1 was killed by SIGKILL" in result.output
    assert "rank 2 raised StateLost: uncorrectable memory error" in result.output
    assert "identical, bit for bit" in result.output


def test_the_ddp_example_runs(tmp_path):
    result = run_ttp(tmp_path, ROOT / "examples" / "ddp_training.py", 250, ranks=2)
    assert result.code == 0
    assert "step 250: best accuracy" in result.output
