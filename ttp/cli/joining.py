"""Brings a launcher into its job, with the controller that it holds: the job's first, or a possible backup."""

import asyncio
import contextlib
import itertools
import math
import socket
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ttp.agent.relay import relaying
from ttp.agent.spec import NodeSpec
from ttp.cli.meeting import Meeting
from ttp.cli.terminal import say
from ttp.controller.founding import Elastic
from ttp.controller.server import Controller, serve
from ttp.controller.settings import Settings, load_settings
from ttp.core.messages import LauncherHello
from ttp.errors import ControllerLost, Taken, UsageError
from ttp.storage.journal import check_shared
from ttp.storage.run_dir import RunDir
from ttp.wire import addresses
from ttp.wire.certs import CONTROLLER, PROCESSOR
from ttp.wire.channel import CONNECT_TIMEOUT_S
from ttp.wire.credentials import Credentials
from ttp.wire.line import Dialer
from ttp.wire.uplink import Uplink

_POLL_S = 0.1
_APPEAR_S = 5  # for credentials to show on a shared file system, once their controller listens
_QUIET_S = 5
_RELAY_ABOVE = 1024  # ranks


@dataclass(frozen=True)
class Joined:
    link: Uplink
    controller: Controller | None


@contextlib.asynccontextmanager
async def join(
    spec: NodeSpec, meeting: Meeting, last_call_s: float, config: Path | None, flags: Mapping[str, str | None]
) -> AsyncIterator[Joined]:
    run_dir = RunDir(spec.run_dir)
    credentials = Credentials.find(run_dir.credentials)
    settings = load_settings(config, run_dir=spec.run_dir, world_size=meeting.nodes[1] * spec.ranks, **flags)
    timeout_s = spec.join_timeout_s if meeting.several else CONNECT_TIMEOUT_S
    async with contextlib.AsyncExitStack() as stack:
        controller = None
        if not meeting.endpoint:
            controller = await stack.enter_async_context(serve(settings, alone=True))
        elif meeting.may_host and addresses.is_local(meeting.host):
            elastic = None if spec.world_size else Elastic(*meeting.nodes, spec.ranks, last_call_s)
            with contextlib.suppress(Taken):  # by another launcher here, or by a daemon
                hosting = serve(_at_endpoint(settings, meeting, spec.local_host), elastic=elastic, sharing=True)
                controller = await stack.enter_async_context(hosting)
        if controller is None:
            await _wait_for_credentials(credentials, meeting, timeout_s)
            if credentials.has(CONTROLLER):
                guest = serve(_as_guest(settings, spec.local_host), guest=True, sharing=True)
                controller = await stack.enter_async_context(guest)
            host, port = addresses.split_address(meeting.endpoint)
            first = addresses.join_address(addresses.resolve(host)[0], port)
        else:
            first = controller.address
        if controller and len({credentials.identity(role).holder.job for role in (CONTROLLER, PROCESSOR)}) > 1:
            raise UsageError(f"the certificates in {credentials} are for different jobs. Issue all with one --job.")
        hello = LauncherHello(
            spec.ranks,
            spec.world_size,
            spec.spares,
            socket.gethostname(),
            spec.node_rank,
            spec.master,
            controller.name if controller else "",
            job_id=spec.run_id,
            program=Path(spec.program.target).name,
        )
        dialer = Dialer(credentials)
        if settings.world_size > _RELAY_ABOVE if spec.relay is None else spec.relay:
            dialer = await stack.enter_async_context(relaying(credentials))
        link = Uplink(hello, [first, *(run_dir.live_addresses() if meeting.endpoint else ())], dialer)
        stack.push_async_callback(asyncio.to_thread, link.close)
        await _wait_for_welcome(link, timeout_s, controller, run_dir if meeting.endpoint else None)
        await asyncio.to_thread(check_shared, link.welcome.shared, link.welcome.run)
        yield Joined(link, controller)


def _at_endpoint(settings: Settings, meeting: Meeting, local_host: str) -> Settings:
    host, port = addresses.split_address(meeting.endpoint)
    if meeting.hides_behind_loopback:
        return settings.model_copy(update={"listen": f"0.0.0.0:{port}", "advertise": local_host})
    return settings.model_copy(update={"listen": addresses.join_address(addresses.resolve(host)[0], port)})


def _as_guest(settings: Settings, local_host: str) -> Settings:
    own = {"listen": addresses.join_address(local_host, 0), "advertise": None, "backup_of": None}
    return settings.model_copy(update=own)


async def _wait_for_credentials(credentials: Credentials, meeting: Meeting, timeout_s: float) -> None:
    loop = asyncio.get_running_loop()
    deadline_s, listening, quiet_until_s = loop.time() + timeout_s, False, loop.time() + _QUIET_S
    while credentials.own and not credentials.has(PROCESSOR):
        if loop.time() > quiet_until_s and not listening:
            say(f"waiting for the first controller, at {meeting.endpoint}")
            quiet_until_s = math.inf
        if loop.time() > deadline_s and listening:
            raise UsageError(
                f"the controller at {meeting.endpoint} runs, but {credentials} has not appeared here, so this node "
                "does not share its run directory, or lacks its TTP_SECRET or TTP_CREDENTIALS. "
                "Give all nodes the same, and one --run-dir on a shared file system."
            )
        if loop.time() > deadline_s:
            raise ControllerLost(f"no controller came up at {meeting.endpoint} within {timeout_s:g} s. Start it there.")
        if not listening:
            with contextlib.suppress(OSError):
                _, writer = await asyncio.wait_for(
                    asyncio.open_connection(*addresses.split_address(meeting.endpoint)), 1
                )
                writer.close()
                deadline_s, listening = loop.time() + _APPEAR_S, True
        await asyncio.sleep(_POLL_S)
        with contextlib.suppress(OSError):
            list(credentials.directory.parent.iterdir())  # NFS then forgets that it was missing.


async def _wait_for_welcome(
    link: Uplink, timeout_s: float, controller: Controller | None, run_dir: RunDir | None
) -> None:
    """The job may start, or start again, at another address than the endpoint."""
    waiting = asyncio.ensure_future(asyncio.to_thread(link.wait_for_welcome, timeout_s))
    ends = [waiting, controller.dispatcher.outcome] if controller else [waiting]
    try:
        for seconds in itertools.count(1):
            if (await asyncio.wait(ends, timeout=1, return_when=asyncio.FIRST_COMPLETED))[0]:  # type: ignore[type-var]
                break
            if run_dir:
                link.also_try(run_dir.live_addresses())
            if seconds == _QUIET_S:
                say(f"waiting to join the job at {link.controllers[0]}" + f" ({link.problem})" * bool(link.problem))
        if controller and controller.dispatcher.outcome.done():
            controller.dispatcher.outcome.result()
        await waiting
    finally:
        waiting.cancel()
