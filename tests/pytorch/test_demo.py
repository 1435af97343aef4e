import re

import pytest
from processes import BIN, ROOT, Command, run_ttp

pytestmark = pytest.mark.cold


def test_the_demo_survives_both_faults_with_the_weights_of_plain_ddp(tmp_path):
    with Command(tmp_path, BIN / "ttp", "demo") as command:
        result = command.finish()
    assert result.code == 0
    assert "rank 1 was killed by SIGKILL" in result.output
    assert "rank 2 raised StateLost: uncorrectable memory error" in result.output
    assert "identical, bit for bit" in result.output


@pytest.mark.thorough
def test_the_ddp_example_runs(tmp_path):
    result = run_ttp(tmp_path, ROOT / "examples" / "ddp_training.py", 250, ranks=2)
    assert result.code == 0
    assert "step 250: best accuracy" in result.output


@pytest.mark.thorough
def test_the_trainer_example_ends_alike_with_a_kill_and_without(tmp_path):
    import transformers

    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": 384, "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(tmp_path / "tiny")
    digests = []
    for name, fault in (("calm", ""), ("killed", "kill at backward when rank=1 and step=7")):
        (tmp_path / name).mkdir()
        arguments = f"--inject={fault}", ROOT / "examples" / "trainer_finetuning.py", tmp_path / "tiny"
        result = run_ttp(tmp_path / name, *arguments, ranks=2)
        assert (result.code, len(result.incidents)) == (0, bool(fault))
        digests += re.findall(r"digest of the weights: (\w+)", result.output)
    assert digests == digests[:1] * 2 != []
