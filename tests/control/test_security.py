"""Callers that a controller must refuse, each while its job trains on. All are aimed at the test's own controller."""

import asyncio
import contextlib
import datetime
import json
import os
import queue
import stat
import subprocess
from dataclasses import replace

import grpc
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from processes import BIN
from threaded import Job, Scenario

import ttp
from ttp.core.messages import Entry, Fault, Heartbeat, Hello, Note, NoteKind, Refusal, Stamp
from ttp.engine import Engine
from ttp.wire import certs
from ttp.wire.certs import CONTROLLER, OPERATOR, PROCESSOR, ROLES, Authority, Holder
from ttp.wire.channel import ATTACH, CONFER, MAX_LANES, MAX_MESSAGE_BYTES, to_controller
from ttp.wire.codec import Envelope, decode, encode, frame, unframe
from ttp.wire.credentials import Credentials, Identity
from ttp.wire.engine import SERVICE
from ttp.wire.streams import MAX_BURST

Code = grpc.StatusCode
STATUS, WATCH = f"/{SERVICE}/Status", f"/{SERVICE}/Watch"
METHODS = {PROCESSOR: ATTACH, CONTROLLER: CONFER, OPERATOR: STATUS}
SECOND = datetime.timedelta(seconds=1)
STRAY = encode(Envelope(Hello(9, 4, token=1)))


def _ending(call):
    with contextlib.suppress(grpc.RpcError):
        list(call)
    return call.code(), call.details()


class Guarded:
    def __init__(self, job, authority):
        self.job, self.authority, self.directory = job, authority, job.directory / "credentials"

    def identity(self, role, job="ours", lifetime=certs.LONG, authority=None):
        certificate, key = (authority or self.authority).issue(role, job, lifetime)
        holder = replace(Holder.of(certificate), job="ours")  # whose controller it expects
        return Identity(
            (self.directory / "ca.pem").read_bytes(), certs.certificate_bytes(certificate), certs.key_bytes(key), holder
        )

    def channel(self, identity):
        return grpc.secure_channel(*to_controller(self.job.address, identity))

    async def ending(self, channel, method, *frames):
        """The status with which the controller ends the call."""
        call = channel.stream_stream(method)(iter(frames), timeout=60)
        return await asyncio.to_thread(_ending, call)

    async def assert_unharmed(self):
        job = self.job
        assert (job.dispatcher.job.stage, job.calls) == ("training", {})
        job.ranks[3].processor.report_fault(RuntimeError("uce"))
        assert await job.on(job.ranks, lambda rank: rank.processor.wait_for_verdict()) == ["returned"] * 4


@pytest.fixture
async def guarded(tmp_path):
    authority, directory = Authority.create(), tmp_path / "credentials"
    directory.mkdir()
    certs.store(directory, "ca", authority.certificate)
    for role in ROLES:
        certs.store(directory, role, *authority.issue(role, "ours"))
    async with Job(tmp_path, Scenario({}, "")).running() as job:
        yield (guard := Guarded(job, authority))
        await guard.assert_unharmed()


async def test_no_certificate_another_cas_and_an_expired_one_fail_the_handshake(guarded):
    own = guarded.identity(PROCESSOR)
    address, _, options = to_controller(guarded.job.address, own)
    for role, method in METHODS.items():
        for channel in (
            grpc.insecure_channel(address, options),
            grpc.secure_channel(address, grpc.ssl_channel_credentials(own.authority), options),
            guarded.channel(guarded.identity(role, authority=Authority.create())),
            guarded.channel(guarded.identity(role, lifetime=-SECOND)),
        ):
            assert (await guarded.ending(channel, method, b""))[0] is Code.UNAVAILABLE


async def test_each_call_checks_the_job_and_the_role(guarded):
    for role, method in (*METHODS.items(), (OPERATOR, WATCH)):
        code, reason = await guarded.ending(guarded.channel(guarded.identity(role, "theirs")), method, b"")
        assert (code, "not for the job ours" in reason) == (Code.PERMISSION_DENIED, True)
        for other in set(ROLES) - {role}:
            code, reason = await guarded.ending(guarded.channel(guarded.identity(other)), method, b"")
            assert (code, f"one for the {role} role" in reason) == (Code.PERMISSION_DENIED, True)


async def test_a_client_refuses_another_jobs_controller(guarded):
    theirs = guarded.identity(OPERATOR)
    channel = guarded.channel(replace(theirs, holder=replace(theirs.holder, job="theirs")))
    assert (await guarded.ending(channel, STATUS, b""))[0] is Code.UNAVAILABLE


async def test_a_certificate_that_expires_is_refused_on_its_open_connection(guarded):
    ranks, operators = (guarded.channel(guarded.identity(role, lifetime=5 * SECOND)) for role in (PROCESSOR, OPERATOR))
    frames = queue.SimpleQueue()
    frames.put(frame([STRAY]))
    calls = ranks.stream_stream(ATTACH)(iter(frames.get, None)), operators.unary_stream(WATCH)(b"")
    for call in calls:
        code, reason = await asyncio.to_thread(_ending, call)
        assert (code, "expired at" in reason) == (Code.UNAUTHENTICATED, True)
    frames.put(None)
    assert (await guarded.ending(operators, STATUS, b""))[0] is Code.UNAUTHENTICATED


async def test_the_ca_and_all_certificates_are_rotated_with_no_restart(guarded, tmp_path):
    def run(*arguments):
        subprocess.run([BIN / "ttp", "certs", *arguments], cwd=tmp_path, check=True, capture_output=True)

    old, job = guarded.identity(OPERATOR), guarded.job
    gate = job.dispatcher.engine._gate
    served, peers = gate.identity, set(job.dispatcher.board.peers.values())
    await asyncio.to_thread(run, "init", "new-ca")
    await asyncio.to_thread(run, "issue", "--ca=new-ca", "--job=ours", "credentials")
    await job.until(lambda: gate.identity.certificate != served.certificate)
    certs.replace_file(guarded.directory / "ca.pem", (tmp_path / "new-ca" / "ca.pem").read_bytes())
    # The ranks' streams are ended, as their CA is gone, and they come back with the new certificate.
    await job.until(lambda: len(set(job.dispatcher.board.welcomed()) - peers) == 4)
    with Engine(tmp_path) as engine:
        assert (await asyncio.to_thread(engine.status)).stage == "training"
    stale = replace(old, authority=(guarded.directory / "ca.pem").read_bytes())
    assert (await guarded.ending(guarded.channel(stale), STATUS, b""))[0] is Code.UNAVAILABLE


async def test_malformed_and_oversized_messages_end_only_their_own_call(guarded):
    note = encode(Envelope(Note(NoteKind.ACK, "", "", 0, Stamp())))
    for role, method, data in (
        (PROCESSOR, ATTACH, b"\xff\xff\xff"),
        (PROCESSOR, ATTACH, frame([b"\xff\xff\xff"])),
        (PROCESSOR, ATTACH, frame([b""])),
        (PROCESSOR, ATTACH, frame([note])),
        (PROCESSOR, ATTACH, frame([STRAY], [1, 2])),
        (PROCESSOR, ATTACH, frame([encode(Envelope(Hello(0, 4)))])),
        (CONTROLLER, CONFER, frame([STRAY])),
        (CONTROLLER, CONFER, frame([note.replace(b"ack", b"axe")])),
        (OPERATOR, STATUS, b"\xff\xff\xff"),
    ):
        assert (await guarded.ending(guarded.channel(guarded.identity(role)), method, data))[0] is Code.INVALID_ARGUMENT
    for role, method in METHODS.items():
        ending = await guarded.ending(guarded.channel(guarded.identity(role)), method, bytes(MAX_MESSAGE_BYTES + 1))
        assert ending[0] is Code.RESOURCE_EXHAUSTED


async def test_too_many_messages_or_lanes_are_refused(guarded):
    flood = frame([STRAY, *[encode(Envelope(Heartbeat(0)))] * 2 * MAX_BURST])
    lanes = range(1, MAX_LANES + 2)
    crowd = frame([encode(Envelope(Hello(9, 4, token=lane))) for lane in lanes], lanes)
    for data, text in ((flood, "in a second"), (crowd, f"may carry {MAX_LANES}")):
        code, reason = await guarded.ending(guarded.channel(guarded.identity(PROCESSOR)), ATTACH, data)
        assert (code, text in reason) == (Code.RESOURCE_EXHAUSTED, True)


async def test_a_stream_cannot_speak_for_a_rank_that_it_does_not_hold(guarded):
    said = Hello(0, 4, token=5), Fault(2, "not mine"), Entry("key", b"")
    frames = queue.SimpleQueue()
    frames.put(frame(encode(Envelope(body, term=1)) for body in said))
    with guarded.channel(guarded.identity(PROCESSOR)) as channel:
        ((_, answer),) = unframe(
            await asyncio.to_thread(next, channel.stream_stream(ATTACH)(iter(frames.get, None)))
        ).letters
        frames.put(None)
    assert isinstance(decode(answer).body, Refusal)
    with pytest.raises(TimeoutError):
        await asyncio.to_thread(guarded.job.ranks[1].processor.store.get, ["key"], 0.2)


async def test_the_store_refuses_too_much_from_one_rank_and_serves_what_all_have_put(guarded):
    stores = [rank.processor.store for rank in guarded.job.ranks]
    for number, store in enumerate(stores[:3]):
        store.set(f"{number}", bytes([number]) * (12 << 20))
    with pytest.raises(ttp.UsageError, match="over 16 MiB"):
        stores[0].set("more", bytes(5 << 20))
    values = await asyncio.to_thread(stores[3].get, ["0", "1", "2"], 60)
    assert [(value[0], len(value)) for value in values] == [(number, 12 << 20) for number in range(3)]


def ttp_certs(directory, *arguments, **env):
    command = [BIN / "ttp", "certs", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, env=os.environ | env)


def test_keys_are_private_and_may_be_encrypted(tmp_path, monkeypatch):
    secret = {"TTP_KEY_PASSWORD": "a pass phrase"}
    runs = [
        ttp_certs(tmp_path, "init", "ca", **secret),
        ttp_certs(tmp_path, "issue", "--ca=ca", "--job=j", "out", **secret),
    ]
    runs.append(ttp_certs(tmp_path, "show", "--json", "out", **secret))
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert [(row["role"], row["job"]) for row in json.loads(runs[2].stdout)] == [(role, "j") for role in ROLES]
    keys = list(tmp_path.glob("*/*.key"))
    assert {(stat.S_IMODE(key.stat().st_mode), b"ENCRYPTED" in key.read_bytes()) for key in keys} == {(0o600, True)}
    assert "has a CA already" in ttp_certs(tmp_path, "init", "ca").stderr
    credentials = Credentials(tmp_path / "out")
    for password, message in (("", "is encrypted. Set TTP_KEY_PASSWORD"), ("wrong", "Check the password")):
        monkeypatch.setenv("TTP_KEY_PASSWORD", password)
        with pytest.raises(ttp.UsageError, match=message):
            credentials.identity(PROCESSOR)
    (tmp_path / "password").write_bytes(b"a pass phrase\r\n")
    monkeypatch.setenv("TTP_KEY_PASSWORD_FILE", str(tmp_path / "password"))
    assert "KEY" not in repr(credentials.identity(PROCESSOR))


def test_unusable_credentials_are_named(tmp_path, monkeypatch):
    authority = Authority.create()
    certs.store(tmp_path, "ca", authority.certificate)
    good, stranger = authority.issue(PROCESSOR, "j"), rsa.generate_private_key(65537, 2048)
    for pair, message in (
        (authority.issue(OPERATOR, "j"), "not for the processor role"),
        (authority.issue(PROCESSOR, "j", -SECOND), "expired at"),
        ((good[0], stranger), "does not go with"),
        (Authority.create().issue(PROCESSOR, "j"), "does not lead to a CA"),
    ):
        certs.store(tmp_path, PROCESSOR, *pair)
        with pytest.raises(ttp.UsageError, match=message):
            Credentials(tmp_path).identity(PROCESSOR)
    certs.store(tmp_path, PROCESSOR, *good)
    (tmp_path / "processor.key").chmod(0o644)
    with pytest.raises(ttp.UsageError, match="chmod 600"):
        Credentials(tmp_path).identity(PROCESSOR)
    monkeypatch.setenv("TTP_SECRET", "hunter2")
    with pytest.raises(ttp.UsageError, match="could be guessed") as refusal:
        Credentials.find(tmp_path)
    assert "hunter2" not in str(refusal.value)
