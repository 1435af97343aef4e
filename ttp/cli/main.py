"""The `ttp` command."""

import click

from ttp.cli.certs import certs
from ttp.cli.chaos import chaos
from ttp.cli.demo import demo
from ttp.cli.reports import incidents, status
from ttp.cli.run import run
from ttp.cli.steer import drain, grow, pause, resume, save, stop, strategy


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ttp-training")
def main() -> None:
    """Fault tolerance for distributed training."""


for _command in (run, demo, chaos, status, incidents, pause, resume, save, stop, drain, grow, strategy, certs):
    main.add_command(_command)
