"""The `ttp` command."""

import importlib

import click

from ttp.cli.importing import importing

_MODULES = {name: name for name in ("certs", "chaos", "demo", "logs", "run", "simulate", "submit", "task")}
_MODULES |= dict.fromkeys(("incidents", "report", "status"), "reports")
_MODULES |= dict.fromkeys(("continue", "drain", "grow", "pause", "save", "stop", "strategy"), "steer")


class _Commands(click.Group):
    """Imports only the command that is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        with importing():
            found = vars(importlib.import_module(f"ttp.cli.{_MODULES[cmd_name]}")).values()
        return next(each for each in found if isinstance(each, click.Command) and each.name == cmd_name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ttp-training")
def main() -> None:
    """Fault tolerance for distributed training."""
