"""The `ttp run` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ttp.cli.berth import Berth
from ttp.cli.run_flags import RunFlags, check_ranks
from ttp.cli.terminal import log_format_option, reporting_errors
from ttp.cli.torchrun_flags import (
    flag,
    node_range,
    other_flags,
    process_count,
    rank_set,
    rank_settings,
    rendezvous_times,
    signal_list,
    stream_masks,
)
from ttp.core.roster import MAX_WORLD_SIZE
from ttp.core.strategies import STRATEGY_NAMES
from ttp.errors import UsageError
from ttp.faults.spec import parse


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@flag("nproc-per-node", default="1", callback=process_count, help="Ranks: a number, auto, cpu or gpu.")
@flag("nnodes", default="1", callback=node_range, metavar="N|MIN:MAX", help="Nodes that train. More wait as spares.")
@flag("rdzv-endpoint", default="", metavar="HOST:PORT", help="Where the nodes meet: one of them, or a ttp-controller.")
@flag("node-rank", type=click.IntRange(0, MAX_WORLD_SIZE), help="This node's place.", show_default="by arrival")
@flag("local-addr", metavar="HOST", help="This node's address.", show_default="that which routes to the controller")
@click.option("--interface", metavar="NAME", help="Use this interface's address.")
@click.option("--backups", metavar="N", help="Backup controllers to keep on other nodes.", show_default="2")
@click.option(
    "--relay/--no-relay",
    default=None,
    help="Carry this node's ranks on one stream to the controller.",
    show_default="above 1,024 ranks",
)
@flag("rdzv-conf", default="", callback=rendezvous_times, help="join_timeout=600,last_call_timeout=30")
@flag("standalone", is_flag=True, hidden=True)
@click.option(
    "--run-dir",
    type=Path,
    envvar="TTP_RUN_DIR",
    metavar="DIR",
    help="Checkpoints, logs, incidents and credentials. Running again with the same one resumes.",
    show_default="a new one under ttp-runs/",
)
@click.option("--spares", type=click.IntRange(0, 64), default=1, help="Processes kept ready to take a rank.")
@click.option(
    "--standby", flag_value="true", default=None, help="Keep a process for each rank that has done the set-up."
)
@click.option("--strategies", metavar="LIST", help="Strategies to allow.", show_default=",".join(STRATEGY_NAMES))
@click.option(
    "--shrink-after",
    metavar="SECONDS",
    help="How long to wait for a replacement before going on without it.",
    show_default="30",
)
@click.option("--min-ranks", metavar="N", help="Fewest ranks to shrink to.", show_default="1")
@click.option(
    "--drain-stragglers", flag_value="true", default=None, help="Move a persistently slow rank to a new process."
)
@click.option(
    "--hang-timeout",
    metavar="SECONDS",
    help="How long ranks may wait for another.",
    show_default="the process group's timeout",
)
@click.option(
    "--checkpoint-every", metavar="N|TIME", help="Steps, or a time such as 90s or 2h; 0 for none.", show_default="10m"
)
@click.option("--keep-checkpoints", metavar="N", help="Checkpoints to keep.", show_default="2")
@click.option(
    "--checksum-every", metavar="N", help="Steps between comparisons of the replicas; 0 for none.", show_default="auto"
)
@click.option("--non-finite", metavar="stop|skip|allow", help="For non-finite gradients.", show_default="stop")
@click.option("--failure-budget", metavar="N/TIME", help="Such as 10/1h, or 25%/30m of the ranks.", show_default="none")
@click.option(
    "--inject",
    metavar="SPEC",
    multiple=True,
    help='A fault to cause, such as "kill at backward when rank=1 and step=50".',
)
@click.option(
    "--rank-env",
    metavar="RANKS:NAME=VALUE",
    multiple=True,
    callback=rank_settings,
    help="A variable for some ranks, such as 0,4-7:DEBUG=1.",
)
@click.option("--metrics-listen", metavar="HOST:PORT", help="For Prometheus.", show_default="a free port on loopback")
@click.option("--page-listen", metavar="HOST:PORT", help="For the status page.", show_default="a free port on loopback")
@log_format_option
@click.option("--config", type=Path, envvar="TTP_CONFIG", metavar="FILE", help="TOML file of controller settings.")
@click.option("--controller", metavar="HOST:PORT", help="Use this running ttp-controller; give its --run-dir too.")
@flag("module", "-m", is_flag=True, help="Run SCRIPT as a module, like python -m.")
@flag("no-python", is_flag=True, help="Run SCRIPT as an executable.")
@flag("max-restarts", type=click.IntRange(0), default=0, help="Times to start again after the job has stopped.")
@flag("log-dir", type=Path, metavar="DIR", help="Where the ranks' logs go.", show_default="RUN_DIR/logs")
@flag("redirects", "-r", default="0", help="Streams to keep off the console: 1 stdout, 2 stderr, 3 both.")
@flag("tee", "-t", default="0", help="Streams to show with the rank in front.")
@flag("local-ranks-filter", callback=rank_set, metavar="LIST", help="Show only these ranks' output.")
@flag("role", default="default", help="Sets ROLE_NAME.")
@flag("rdzv-id", default="none", help="Sets TORCHELASTIC_RUN_ID.")
@flag("master-addr", default="127.0.0.1", help="Sets MASTER_ADDR; with several nodes, it is where they meet.")
@flag("master-port", type=click.IntRange(0, 65535), help="Likewise.", show_default="a free port; 29500 for several")
@flag(
    "signals-to-handle",
    default="SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    callback=signal_list,
    help="These save and stop.",
)
@flag(
    "shutdown-timeout", type=click.FloatRange(0), help="Seconds to save after such a signal.", show_default="no limit"
)
@other_flags
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(**options: Any) -> None:
    """Run a training script on this node, in place of torchrun.

    For several nodes, run the same command on each, with --nnodes, --rdzv-endpoint and a shared --run-dir.
    Under srun, those are found by themselves.
    """
    flags, settings = RunFlags.split(options)
    program, berth = flags.program(), click.get_current_context().find_object(Berth)
    with reporting_errors():
        if not berth:
            flags, berth = flags.under_srun()
        flags.check(settings)
        meeting = flags.meeting(berth)
        spec = flags.node_spec(program, meeting, berth)
        from ttp.cli.launch import Launch

        last_call_s = flags.rdzv_conf["last_call_timeout"]
        raise SystemExit(Launch(flags.signals_to_handle, meeting, last_call_s, flags.config, settings, berth).run(spec))


def check_flags(flags: Sequence[str], config: Path | None, world_size: int) -> None:
    """Finds what `run` would refuse, before a job has waited in a queue."""
    from ttp.controller.settings import Settings, load_settings

    try:
        values = run.make_context("ttp run", [*flags, "script"]).params
        for name in ("redirects", "tee"):
            stream_masks(values[name], 1, f"--{name}")
    except click.UsageError as error:
        raise UsageError(error.format_message()) from None
    check_ranks(values["rank_env"], world_size)
    for text in values["inject"]:
        parse(text)
    settings = {name: value for name, value in values.items() if name in Settings.model_fields}
    load_settings(config, **settings | {"run_dir": Path(), "world_size": world_size})
