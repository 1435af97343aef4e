"""The `ttp` command."""

import click

from ttp.cli.chaos import chaos
from ttp.cli.demo import demo
from ttp.cli.run import run


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ttp-training")
def main() -> None:
    """Fault tolerance for distributed training."""


main.add_command(run)
main.add_command(demo)
main.add_command(chaos)
