"""The engine service and the operator's commands, on a real controller.

Many tests have the name of a situation of MindIO TFT's. docs/mindio.md explains the outcomes that differ.
"""

import asyncio
import contextlib
import json
import sys

import pytest
from click.testing import CliRunner
from processes import ROOT, Command
from threaded import Job, Rank, Scenario, layout

import ttp
from ttp.cli.main import main
from ttp.controller.server import serve
from ttp.controller.settings import load_settings
from ttp.engine import Engine, IncidentReport, Notice, Offer, RankFault, Registered, StopComplete

EVERYTHING = Scenario({}, "", strategies="retry,replace,shrink,reload")


class Manager:
    def __init__(self, job):
        self.job, self.engine = job, Engine(job.directory, timeout=60)
        self.heard = []

    async def __call__(self, method, *arguments, **keywords):
        return await asyncio.to_thread(getattr(self.engine, method), *arguments, **keywords)

    async def hear(self, kind):
        while not (self.heard and isinstance(self.heard[-1], kind)):
            self.heard.append(await asyncio.to_thread(next, self.reports))
        self.heard.append(None)
        return self.heard[-2]


@contextlib.asynccontextmanager
async def managed(directory, scenario=EVERYTHING, **settings):
    async with Job(directory, scenario).running(**{"engine_timeout": 60} | settings) as job:
        manager = Manager(job)
        with manager.engine:
            manager.reports = await manager("reports", manage=True)
            yield job, manager


def verdicts(job, ranks):
    return asyncio.ensure_future(job.on(ranks, lambda rank: rank.processor.wait_for_verdict()))


async def lose_rank_3(job, manager):
    """Returns the offer, and the survivors' wait for their verdict."""
    await job.on(job.ranks[3:], Rank.die)
    waiting = verdicts(job, job.ranks[:3])
    return await manager.hear(Offer), waiting


def calls(ranks, *names):
    return [sum(len(rank.contexts[name]) for rank in ranks) for name in names]


def go_to_boundary(rank):
    with contextlib.suppress(ttp.Interrupted):
        return rank.processor.between_steps() or "passed"
    return rank.processor.wait_for_verdict()


async def held_at(job, ranks, step):
    await job.until(lambda: all(rank.processor._orders.halting.holds(step) for rank in ranks))


async def test_downgrade_and_downgrade_then_upgrade(tmp_path):
    async with managed(tmp_path, Scenario({}, "", strategies="retry,shrink", updating=(3,))) as (job, manager):
        live = job.ranks[:3]
        job.ranks[3].processor.report_fault(RuntimeError("process"))
        waiting = verdicts(job, job.ranks)
        offer = await manager.hear(Offer)
        assert [type(report) for report in manager.heard[:-1]] == [Registered] * 4 + [RankFault, StopComplete, Offer]
        assert (manager.heard[4].rank, manager.heard[4].kind, manager.heard[5].step) == (3, "process", 2)
        assert offer.strategies == ("shrink", "save")
        await manager("choose", offer, "shrink", parameter="batch=96")
        assert await waiting == ["returned"] * 3 + ["exited"]
        assert calls(live, "stop", "clean", "downgrade_rebuild", "rebuild") == [3, 3, 3, 0]
        [context] = live[0].contexts["downgrade_rebuild"]
        assert (context.carriers, context.parameter, context.step) == ({3: 1}, "batch=96", 2)
        assert [rank.processor.carried for rank in live] == [(), (3,), ()]
        await job.on(live, Rank.update)
        result = await manager.hear(IncidentReport)
        assert (result.strategy, result.training_ranks) == ("shrink", 3)

        [job.ranks[3]] = await job.on([3], lambda rank: Rank(job, rank))
        joining = asyncio.ensure_future(job.on(job.ranks[3:], lambda rank: rank.processor.start(rank.groups)))
        await held_at(job, live, 3)
        assert await job.on(live, go_to_boundary) + await joining == ["returned"] * 4
        names = "stop", "clean", "upgrade_rebuild", "upgrade_repair", "upgrade_rollback"
        assert calls(job.ranks, *names) == [6, 6, 4, 4, 4] and job.calls["receive"] == 1
        assert [(move.source, move.destination) for move in job.ranks[3].contexts["upgrade_repair"][0].transfers] == [
            (1, 3)
        ]
        assert all(rank.state == rank.state_at(3) and not rank.processor.carriers for rank in job.ranks)


async def test_pause_continue(tmp_path):
    async with managed(tmp_path) as (job, manager):
        assert await job.on(job.ranks, go_to_boundary) == ["passed"] * 4
        with pytest.raises(ttp.Refused, match="not paused"):
            await manager("resume")
        pausing = asyncio.ensure_future(manager("pause", 30))
        await held_at(job, job.ranks, 3)
        halted = asyncio.ensure_future(job.on(job.ranks, lambda rank: rank.update() or go_to_boundary(rank)))
        assert (await pausing).step == 3
        assert (await manager("status")).stage == "paused" and not halted.done()
        await manager("resume")
        assert await halted == ["passed"] * 4
        assert calls(job.ranks, "pause", "resume", "stop", "clean", "save", "rename") == [4, 4, 0, 0, 0, 0]


async def test_hot_switch_waits_for_replacement(tmp_path):
    async with managed(tmp_path) as (job, manager):
        draining = asyncio.ensure_future(manager("drain", [0]))
        assert "start another process with RANK=0" in (await manager.hear(Notice)).text
        old, [new] = job.ranks[0], await job.on([0], lambda rank: Rank(job, rank))
        assert (await manager("status")).ranks[0].note == "being drained; its new process is in set-up"
        assert await job.on(job.ranks, lambda rank: rank.update() or go_to_boundary(rank)) == ["passed"] * 4
        joining = asyncio.ensure_future(job.on([new], lambda rank: rank.processor.start(rank.groups)))
        await held_at(job, job.ranks, 4)
        endings = await job.on(job.ranks, lambda rank: rank.update() or go_to_boundary(rank))
        assert endings + await joining == ["exited"] + ["returned"] * 4
        job.ranks[0] = new
        assert new.state == new.state_at(4) and old.contexts["exit"][0].failure == ""
        await job.on(job.ranks, Rank.update)
        assert (await draining).text == "rank 0 drained"


async def test_dump_chosen_by_engine(tmp_path):
    async with managed(tmp_path) as (job, manager):
        offer, waiting = await lose_rank_3(job, manager)
        assert offer.strategies == ("shrink", "replace", "reload", "save")
        await manager("choose", offer, "save")
        assert await waiting == ["exited"] * 3 and calls(job.ranks, "save", "rename") == [2, 1]
        assert (await manager.hear(IncidentReport)).step == (await job.dispatcher.outcome).saved_step == 2
        assert await asyncio.to_thread(list, manager.reports) == []


@pytest.mark.parametrize(
    "case", ["engine-chooses-exit", "engine-invalid-strategy", "engine-skips-stop", "engine-rejects-offer", "slow"]
)
async def test_a_poor_manager_gets_an_error_and_the_job_goes_on(tmp_path, case):
    async with managed(tmp_path, **({"engine_timeout": 0.1} if case in ("slow", "engine-skips-stop") else {})) as (
        job,
        manager,
    ):
        if case == "engine-skips-stop":  # It answers before it is asked.
            with pytest.raises(ttp.Refused, match="offer 1 is not open"):
                await manager("choose", Offer(1, 1, ("save",), 0), "save")
        offer, waiting = await lose_rank_3(job, manager)
        if case == "engine-rejects-offer":
            manager.reports.close()
        elif case in ("slow", "engine-skips-stop"):
            assert "the manager chose nothing within 0.1 s" in (await manager.hear(Notice)).text
            with pytest.raises(ttp.Refused, match="is not open"):
                await manager("choose", offer, "save")
        else:
            with pytest.raises(ttp.Refused, match=r"is not on offer\. Choose from shrink, replace"):
                await manager("choose", offer, "exit" if case == "engine-chooses-exit" else "retry")
        assert await waiting == ["returned"] * 3
        assert [(rank.processor.step, rank.processor.carriers) for rank in job.ranks[:3]] == [(2, {3: 1})] * 3


async def test_engine_stop_before_any_rank_and_other_refusals(tmp_path):
    async with serve(load_settings(run_dir=tmp_path, world_size=4)) as controller:

        def ask():
            with Engine(controller=controller.address, credentials=tmp_path / "credentials") as engine:
                reports = engine.reports(manage=True)
                for call, reason in [
                    (lambda: engine.stop_training([RankFault(0)]), "training has not begun"),
                    (lambda: engine.reports(manage=True), "the job has a manager"),
                    (lambda: engine.pause(float("nan")), "a pause cannot last"),
                    (lambda: engine.allow(["magic"]), "Name one or more of retry"),
                    (lambda: engine.allow(["retry"], "x" * 2000), "Keep it to 1023"),
                    (lambda: engine.cancel_drain([4]), "there is no rank 4"),
                    (lambda: engine.cancel_drain(node="elsewhere"), "no rank trains on 'elsewhere'"),
                    (engine.cancel_drain, "no drain is under way"),
                    (engine.grow, "it cannot grow"),
                ]:
                    with pytest.raises(ttp.Refused, match=reason):
                        call()
                with pytest.raises(ttp.UsageError, match="cannot be sent"):
                    engine.drain([2**40])
                assert engine.status().stage == "starting" and engine.incidents() == []
                assert engine.stop().text == "stopped before training began"
                assert list(reports) == []

        await asyncio.to_thread(ask)


async def test_faults_that_the_manager_saw_cost_no_good_state(tmp_path):
    async with managed(tmp_path, Scenario({}, "", kinds=layout(4), strategies="retry,replace")) as (job, manager):
        waiting = verdicts(job, job.ranks)
        await manager("stop_training")
        first = await manager.hear(Offer)
        job.ranks[1].state = [None]
        await manager("stop_training", [RankFault(1, "state-lost", "ECC errors on its device")])
        with pytest.raises(ttp.Refused, match="is not open"):
            await manager("choose", first, "retry")
        await manager("choose", await manager.hear(Offer), "retry")
        assert await waiting == ["returned"] * 4 and job.ranks[1].state == job.ranks[1].state_at(2)
        await job.on(job.ranks, Rank.update)
        assert "rank 1 was found faulty by the manager (ECC errors" in (await manager.hear(IncidentReport)).cause

        waiting = verdicts(job, job.ranks)
        await manager("stop_training", [RankFault(rank) for rank in range(4)])
        assert await waiting == ["exited"] * 4 and (await job.dispatcher.outcome).saved_step == 3


async def command(directory, *arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, [*arguments, f"--run-dir={directory}"])


async def test_an_operator_sees_a_recovery_that_waits_and_changes_its_strategy(tmp_path):
    async with Job(tmp_path, Scenario({}, "", strategies="replace")).running() as job:
        assert (await command(tmp_path, "strategy", "--now=save")).exit_code == 1
        await job.on(job.ranks[3:], Rank.die)
        waiting = verdicts(job, job.ranks[:3])
        await job.until(lambda: "arrival" in job.dispatcher.job.status().detail)
        status = (await command(tmp_path, "status")).output
        assert status.startswith("recovering at step ") and "3 of 4 ranks\nincident 1 is in its arrival phase" in status
        assert status.splitlines()[-1].split()[:2] == ["3", "awaited"]
        assert (await command(tmp_path, "strategy")).output == "replace,save\nincident 1 could take replace, save\n"
        assert (await command(tmp_path, "strategy", "magic")).exit_code == 2
        assert (await command(tmp_path, "strategy", "replace,shrink", "--parameter=[red]")).exit_code == 0
        assert await waiting == ["returned"] * 3
        assert job.ranks[0].contexts["downgrade_rebuild"][0].parameter == "[red]"
        await job.on(job.ranks[:3], Rank.update)
        await job.until((tmp_path / "incidents.jsonl").exists)
        assert "carried by rank 1" in (await command(tmp_path, "status")).output
    assert (await command(tmp_path, "pause")).exit_code == 3
    with (tmp_path / "incidents.jsonl").open("a") as log:
        log.write('{"format": 1, "number": 2, "cau')
    listed = await command(tmp_path, "incidents", "--json")
    incident = json.loads(listed.stdout)[0]
    assert (incident["ranks"], incident["strategy"], incident["cause"]) == ([3], "shrink", "rank 3 lost its connection")
    assert {"stop", "arrival", "restore", "first step"} <= incident["phases_s"].keys() and "damaged" in listed.stderr
    assert "rank 3 lost its connection" in (await command(tmp_path, "incidents")).stdout
    assert (await command(tmp_path / "nowhere", "incidents")).exit_code == 2
    assert "no job has run in" in (await command(tmp_path.parent, "incidents")).output


async def test_the_example_manager(tmp_path):
    async with Job(tmp_path, EVERYTHING).running() as job:
        with Command(tmp_path, sys.executable, ROOT / "examples" / "manager.py", tmp_path) as example:
            await asyncio.to_thread(example.wait_for_output, "managing the job")
            await job.on(job.ranks[3:], Rank.die)
            assert await verdicts(job, job.ranks[:3]) == ["returned"] * 3
            assert job.ranks[0].contexts["downgrade_rebuild"][0].parameter == "spares=1"
            await job.on(job.ranks[:3], lambda rank: rank.update() or rank.processor.finish())
            assert await asyncio.to_thread(example.process.wait, 60) == 0
            assert "shrink took" in example.output and example.output.endswith("the job has ended\n")
