"""Runs the manual's code as it is written there, through a kill."""

import re
import shlex

import pytest
from processes import ROOT, run_ttp, variants, write

KILL = "--inject=kill at backward when rank=1 and step=3"
GIVEN = """
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
import ttp.torch

torch.manual_seed(0)
Net, loss_fn = lambda: nn.Linear(4, 2), nn.functional.mse_loss
dataset = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randn(16, 2))
loader = torch.utils.data.DataLoader(dataset, 4)
"""
ZERO = """
job = ttp.torch.init()
model = DistributedDataParallel(Net())
{}
job.protect(model=model, optimizer=optimizer)
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, batch):
        return loss_fn(self.net(batch[0]), batch[1])
    validation_step = training_step
    def configure_optimizers(self):
        self.trainer.fit_loop.max_epochs = 3
        return torch.optim.AdamW(self.parameters())
module, validation_loader = Module(), loader
"""
TRAINER = """
from transformers import TrainingArguments
class Model(nn.Linear):
    def forward(self, x, labels):
        return {"loss": loss_fn(super().forward(x), labels)}
import functools
TrainingArguments = functools.partial(TrainingArguments, use_cpu=True, per_device_train_batch_size=2)
model, dataset = Model(4, 2), [{"x": x, "labels": y} for x, y in dataset]
"""


def snippet(page, number=0):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[number].replace("10_000", "6")


def run_through_a_kill(directory, *parts, ranks=2):
    result = run_ttp(directory, KILL, write(directory, "\n".join([GIVEN, *parts])), ranks=ranks)
    assert result.code == 0
    assert [(each["strategy"], each["recovered"], each["inexact"]) for each in result.incidents] == [
        ("replace", True, "")
    ]
    return result


@pytest.mark.cold
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_readmes_script_leaves_a_checkpoint_that_loads_as_the_manual_says(tmp_path):
    import torch

    extras = "evaluate = print", snippet("docs/detection.md", 0), snippet("docs/detection.md", 1)
    run_through_a_kill(tmp_path, snippet("README.md"), *extras, "torch.save(model.module.weight, f'{job.rank}.pt')")
    model = torch.nn.Linear(4, 2)
    loading = snippet("docs/checkpoints.md").replace("my-run", f"{tmp_path}/run").replace("123", "006")
    exec(loading, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    assert all(torch.equal(model.weight, torch.load(tmp_path / f"{rank}.pt")) for rank in range(2))


@pytest.mark.parametrize(("number", "frame"), [(0, "{}"), *variants((1, ZERO))], ids=["hsdp", "zero"])
def test_a_sharded_model(tmp_path, number, frame):
    set_up = frame.format(snippet("docs/sharding.md", number))
    result = run_through_a_kill(tmp_path, set_up, snippet("docs/shrinking.md"), ranks=4)
    assert "each shard is on at least 2 ranks" in result.output


@pytest.mark.parametrize(("number", "given"), variants((0, LIGHTNING), (1, TRAINER)), ids=["lightning", "trainer"])
def test_a_framework(tmp_path, number, given):
    run_through_a_kill(tmp_path, given, snippet("docs/frameworks.md", number).replace("devices=8", "devices=2"))


@pytest.mark.thorough
def test_the_sharded_example_as_its_first_lines_say(tmp_path):
    [command] = re.findall(r"^ttp run (.*)", (ROOT / "examples" / "sharded_training.py").read_text(), re.MULTILINE)
    result = run_ttp(tmp_path, *shlex.split(command.replace("examples/", f"{ROOT}/examples/")))
    assert (result.code, [each["strategy"] for each in result.incidents]) == (0, ["replace"])
