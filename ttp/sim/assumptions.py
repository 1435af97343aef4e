"""Says in words what a simulation has assumed."""

from collections.abc import Callable
from statistics import median_low

from ttp.core.words import name_duration, name_size
from ttp.sim.description import Effect
from ttp.sim.faults import Generated, Rate
from ttp.sim.hardware import Hardware
from ttp.sim.samples import Time
from ttp.sim.scenario import Scenario


def list_assumptions(scenario: Scenario, runs: int) -> dict[str, str]:
    def typical(read: Callable[[Hardware], float], name: Callable[[float], str] = name_duration) -> str:
        return name(median_low(read(job.hardware) for job in scenario.jobs))

    lines = {"Sources": "; ".join(scenario.sources)} if scenario.sources else {}
    return lines | {
        "Jobs": _name_jobs(scenario),
        "Faults": _name_faults(scenario),
        "Step": f"{typical(lambda h: h.step_s)}, and ttp adds {typical(lambda h: h.overhead, '{:.1%}'.format)}",
        "State": f"{typical(lambda h: h.state_size, name_size)} in one copy; {typical(lambda h: h.transfer_s)} to "
        f"repair a rank, at {typical(lambda h: h.bandwidth, name_size)}/s",
        "Checkpoint": f"a stall of {typical(lambda h: h.stall_s)}, at {typical(lambda h: h.host_bandwidth, name_size)}"
        f"/s; {typical(lambda h: h.write_s)} to write in the background and {typical(lambda h: h.load_s)} to load, at "
        f"{typical(lambda h: h.storage_bandwidth, name_size)}/s",
        "Restart": f"{typical(lambda h: h.start_s)}, and then the load",
        "Recovery": f"{typical(lambda h: h.stop_s)} to stop, beside {typical(lambda h: h.set_up_s)} for a "
        f"replacement's set-up; {typical(lambda h: h.rebuild_s)} to rebuild the groups",
        "Runs": f"{runs} for each plan, from seed {scenario.seed}; the margin is a 95% confidence interval "
        f"{'among them' if runs > 1 else 'among ten parts of it'}, and takes all of the above as true",
    }


def _name_jobs(scenario: Scenario) -> str:
    jobs, nodes = scenario.jobs, f"{scenario.nodes:,} node{'s' * (scenario.nodes != 1)}"
    if jobs[0].steps is None:
        shape = jobs[0].hardware.shape
        copies = f"{shape.copies:,} copies of the model" if shape.copies > 1 else "snapshots and no replicas"
        return f"one of {shape.ranks:,} ranks on {nodes}, with {copies}, for {name_duration(scenario.end_s)}"
    sizes = [job.hardware.shape.ranks for job in jobs]
    return (
        f"{len(jobs):,}, of {min(sizes):,} to {max(sizes):,} ranks, on {nodes}, in order of arrival; "
        "the times below are their medians"
    )


def _name_faults(scenario: Scenario) -> str:
    faults = scenario.faults
    if isinstance(faults, Generated):
        return "; ".join(map(_name_rate, faults.rates)) or "none"
    effects = sorted({fault.effect for fault in faults.faults})
    return (
        f"{len(faults.faults):,} on a cluster of {faults.recorded_nodes:,} in {name_duration(faults.length_s)}, "
        "and repeated at other times for any further nodes; "
        + ", ".join(f"{effect} detected in {name_duration(faults.detection_s[effect])}" for effect in effects)
    )


def _name_rate(rate: Rate) -> str:
    name = f"{rate.name} ({rate.effect})" if rate.name else rate.effect
    burst = f", {rate.burst} nodes at once" * (rate.burst > 1)
    repair = f", repaired in {_name_time(rate.repair)}" * (rate.effect is Effect.NODE)
    return f"{name} every {name_duration(rate.mtbf_s)}{burst}, detected in {_name_time(rate.detection)}{repair}"


def _name_time(time: Time) -> str:
    return name_duration(time.mean) + " on average" * bool(time.std or time.discrete)
