"""Serves one job over gRPC."""

import asyncio
import contextlib
import gc
import resource
import secrets
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ttp.controller.dispatcher import Dispatcher
from ttp.controller.founding import Elastic, Founding
from ttp.controller.settings import Settings
from ttp.core.seat import Seat
from ttp.errors import Taken
from ttp.storage import checkpoints
from ttp.storage.journal import Journal, Mark
from ttp.storage.run_dir import RunDir
from ttp.wire.addresses import join_address, route_to, split_address
from ttp.wire.certs import CONTROLLER, PROCESSOR, ensure_credentials
from ttp.wire.channel import SERVER_OPTIONS, SERVICE
from ttp.wire.credentials import Credentials
from ttp.wire.gate import Gate
from ttp.wire.streams import serving

_FAREWELL_S = 5  # for the last orders to be delivered
_POLL_S = 0.01


@dataclass(frozen=True)
class Controller:
    address: str
    metrics_address: str
    page_address: str
    dispatcher: Dispatcher

    @property
    def name(self) -> str:
        return self.dispatcher.seat.council.me

    @property
    def leads(self) -> bool:
        return self.dispatcher.seat.job is not None

    async def retire(self) -> None:
        """Gives the job a few seconds to do without this controller's vote."""
        seat = self.dispatcher.seat
        seat.retiring, loop = True, asyncio.get_running_loop()
        patience_s = loop.time() + _FAREWELL_S
        while not self.dispatcher.outcome.done() and seat.council.is_voter and loop.time() < patience_s:
            await asyncio.sleep(_POLL_S)


@contextlib.asynccontextmanager
async def serve(
    settings: Settings,
    *,
    guest: bool = False,
    alone: bool = False,
    sharing: bool = False,
    elastic: Elastic | None = None,
) -> AsyncIterator[Controller]:
    """A `guest` starts no job, and waits to be made a backup. One that is `alone` ends together with all ranks.

    One that is `sharing` its host with others of the job takes free ports for HTTP, if they have those that were set.
    """
    run_dir, guest = RunDir(settings.run_dir.absolute()), guest or bool(settings.backup_of)
    credentials = Credentials.find(run_dir.credentials)
    if not alone:
        _make_room()
    async with contextlib.AsyncExitStack() as stack:
        run_dir.create() if guest else stack.enter_context(run_dir.hold())
        if credentials.own and not guest:
            ensure_credentials(credentials.directory)
        founding = None if guest else Founding(settings, run_dir, elastic, alone=alone)
        gate, server = Gate(credentials), grpc.aio.server(options=SERVER_OPTIONS)
        address = _listen(server, settings, gate, founding.last_address if founding else "")
        seat = Seat(f"{address}/{secrets.token_hex(4)}", settings.silence_timeout, alone=alone)
        seat.council.contacts.update([settings.backup_of, *run_dir.live_addresses()] if settings.backup_of else ())
        dispatcher = Dispatcher(seat, gate, run_dir, founding)
        await _add_services(server, gate, dispatcher)
        await server.start()
        stack.push_async_callback(_stop, server, dispatcher, run_dir, address)
        stack.callback(asyncio.create_task(gate.review(dispatcher.warn)).cancel)
        stack.enter_context((lookout := dispatcher.lookout).serve(settings, sharing=sharing))
        dispatcher.start()
        yield Controller(address, lookout.metrics_address, lookout.page_address, dispatcher)


def _make_room() -> None:
    """For a connection to each rank. A burst of their messages would otherwise set off one collection after another."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.set_threshold(500_000, 10, 10)


async def _add_services(server: grpc.aio.Server, gate: Gate, dispatcher: Dispatcher) -> None:
    handlers = {
        "Attach": serving(gate, PROCESSOR, dispatcher.board.accept),
        "Confer": serving(gate, CONTROLLER, dispatcher.colleagues.accept),
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(SERVICE, handlers), dispatcher.engine.handlers()]
    )
    checker = health.aio.HealthServicer()
    await checker.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)


async def _stop(server: grpc.aio.Server, dispatcher: Dispatcher, run_dir: RunDir, address: str) -> None:
    job, loop = dispatcher.seat.job, asyncio.get_running_loop()
    ended = job is not None and job.state.ended
    deadline_s = loop.time() + _FAREWELL_S
    while ended and dispatcher.board.welcomed() and loop.time() < deadline_s:
        await asyncio.sleep(_POLL_S)
    dispatcher.close()
    await dispatcher.colleagues.close(_POLL_S * 10)
    dispatcher.board.hang_up()
    await server.stop(_FAREWELL_S / 10 if ended else None)
    run_dir.withdraw(address)
    if job and (ended or dispatcher.seat.alone) and not job.state.saving_only:
        mark = Mark.read(shared := Path(job.state.checkpoints))
        if dispatcher.seat.alone or (mark and mark.run == dispatcher.seat.council.run):  # and not the next run's
            checkpoints.remove_partial(shared)
            Journal(run_dir.journal).remove()
            Mark.remove(shared)


def _listen(server: grpc.aio.Server, settings: Settings, gate: Gate, last_address: str) -> str:
    """Returns the address at which others reach it. For port 0 it takes the port that they know, if that is free."""
    host, port = split_address(settings.listen)
    if settings.backup_of and "listen" not in settings.model_fields_set:
        host = route_to(split_address(settings.backup_of)[0])
    public = settings.advertise or (socket.gethostname() if host in ("0.0.0.0", "::") else host)
    known = split_address(last_address) if last_address and not port else None
    for candidate in [known[1], 0] if known and known[0] == public else [port]:
        with contextlib.suppress(RuntimeError):
            return join_address(public, server.add_secure_port(join_address(host, candidate), gate.for_server()))
    raise Taken(
        f"cannot listen on {settings.listen}: the port is taken, or the host is not this machine. "
        "Free the port, or change --listen (port 0 takes a free one)."
    )
