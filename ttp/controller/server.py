"""Serves one job over gRPC."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ttp.controller.dispatcher import Dispatcher, Peer
from ttp.controller.settings import Settings
from ttp.core.machine import Job
from ttp.errors import UsageError
from ttp.storage import checkpoints
from ttp.storage.run_dir import RunDir
from ttp.wire.certs import ensure_credentials
from ttp.wire.channel import SERVER_OPTIONS, SERVICE, Identity, split_address
from ttp.wire.codec import Envelope, decode

_FAREWELL_S = 5  # for the last orders to be delivered


@dataclass(frozen=True)
class Controller:
    address: str
    metrics_address: str
    dispatcher: Dispatcher


@contextlib.asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[Controller]:
    run_dir = RunDir(settings.run_dir.absolute())
    with run_dir.hold():
        ensure_credentials(run_dir.credentials)
        checkpoints.remove_partial(run_dir.checkpoints)
        saved, notices = _find_checkpoints(run_dir, settings.world_size)
        job = Job(settings.world_size, settings.policy(), str(run_dir.checkpoints), saved)
        dispatcher = Dispatcher(job, run_dir, notices)
        with dispatcher.metrics.serve(settings.metrics_listen) as metrics_address:
            server = await _build_server(dispatcher)
            address = _listen(server, settings.listen, Identity.load(run_dir.credentials, "controller"))
            await server.start()
            try:
                run_dir.announce(address=address, metrics=metrics_address)
                yield Controller(address, metrics_address, dispatcher)
            finally:
                await server.stop(_FAREWELL_S if dispatcher.outcome.done() else None)
                checkpoints.remove_partial(run_dir.checkpoints)


def _find_checkpoints(run_dir: RunDir, world_size: int) -> tuple[list[int], list[str]]:
    found, damaged = checkpoints.newest(run_dir.checkpoints)
    notices = [f"skipping a checkpoint: {problem}" for problem in damaged]
    if found is None:
        return [], notices
    if found.world_size != world_size:
        raise UsageError(
            f"{found.path} was saved by {found.world_size} ranks, and this job has {world_size}. "
            "That would change the global batch, and each rank's place in the data. "
            f"Run with {found.world_size} ranks, or give another --run-dir to start afresh."
        )
    inexact = f"; NOT EXACT: {found.inexact}" if found.inexact else ""
    saved = [step for step in checkpoints.steps(run_dir.checkpoints) if step <= found.step]
    return saved, [*notices, f"resuming at step {found.step} from {found.path}{inexact}"]


async def _build_server(dispatcher: Dispatcher) -> grpc.aio.Server:
    server = grpc.aio.server(options=SERVER_OPTIONS)
    methods = {"Rank": dispatcher.from_rank, "Launcher": dispatcher.from_launcher}
    handlers = {name: _stream_handler(dispatcher, receive) for name, receive in methods.items()}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(SERVICE, handlers), dispatcher.engine.handlers()]
    )
    checker = health.aio.HealthServicer()
    await checker.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    return server


def _stream_handler(
    dispatcher: Dispatcher, receive: Callable[[Peer, Envelope], None]
) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def read(requests: AsyncIterator[bytes], peer: Peer) -> None:
        try:
            async for data in requests:
                try:
                    envelope = decode(data)
                except (DecodeError, ValueError):
                    peer.refuse("a message could not be read. Install the same version of ttp everywhere.")
                    return
                receive(peer, envelope)
        finally:
            dispatcher.closed(peer)
            peer.outbox.put_nowait(None)

    async def stream(requests: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]") -> None:
        peer = Peer(split_address(unquote(context.peer()).partition(":")[2]))
        reader = asyncio.create_task(read(requests, peer))
        try:
            while (data := await peer.outbox.get()) is not None:
                await context.write(data)
        finally:
            reader.cancel()

    return grpc.stream_stream_rpc_method_handler(stream)


def _listen(server: grpc.aio.Server, listen: str, identity: Identity) -> str:
    """Returns the address at which others reach it."""
    try:
        port = server.add_secure_port(listen, identity.for_server())
    except RuntimeError:
        raise UsageError(
            f"cannot listen on {listen}: the port is taken, or the host is not this machine. "
            "Free the port, or change --listen (port 0 takes a free one)."
        ) from None
    everywhere = split_address(listen)[0] in ("0.0.0.0", "::")
    return f"{socket.gethostname() if everywhere else listen.rpartition(':')[0]}:{port}"
