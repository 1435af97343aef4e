"""Asks the simulated job for planned moves at random moments, and plays a cluster manager that may be a poor one."""

import itertools

from simulation.ranks import GOOD
from ttp.core import requests
from ttp.core.events import Asked, Managed, Settled
from ttp.core.messages import Notice
from ttp.core.strategies import STRATEGY_NAMES


class Operators:
    def __init__(self, world):
        self.world, self.rng = world, world.rng
        self.asked, self.open, self._tickets = False, {}, itertools.count()
        self.meddled = False  # in a way that may rightly end the job
        self.paused_at = None
        self.done = []

    def plan(self):
        if self.rng.random() < 0.3:
            self.world.handle(Managed(True))
            self.world.later(self.rng.random() * 20, self.world.handle, Managed(False))
        for _ in range(self.rng.choice([0, 1, 3, 8])):
            self.world.later(self.rng.random() * 4, self.make_request)

    def make_request(self):
        rng, world = self.rng, self.world
        ranks = tuple(rng.sample(range(world.size), rng.choice([1, 1, world.size])))
        choices = [
            requests.PauseRequest(rng.choice([0.5, 5, 40])),
            requests.ContinueRequest(),
            requests.SaveRequest(),
            *[requests.DrainRequest(ranks)] * 3,
            *[requests.DrainRequest(ranks, shrink=True)] * (not world.harmless or world.rigid_from != 4),
            requests.CancelDrainRequest(),
            requests.GrowRequest(),
        ]
        if rng.random() < 0.3:
            choices += [requests.SaveAndStopRequest(), requests.StopTrainingRequest()]
            choices += [requests.AllowRequest(tuple(rng.sample(STRATEGY_NAMES, 3)))] * (not world.harmless)
        self.ask(rng.choice(choices))

    def report_fault(self, process):
        ranks = self.rng.choice([[process.rank], [process.rank], range(self.world.size)])
        self.ask(requests.StopTrainingRequest(tuple(requests.RankFault(rank) for rank in ranks)))

    def ask(self, request):
        self.asked, ticket = True, next(self._tickets)
        self.meddled |= isinstance(request, requests.AllowRequest | requests.SaveAndStopRequest) or getattr(
            request, "shrink", False
        )
        self.open[ticket] = request, self.world.floor, len(self.world.reports)
        self.world.handle(Asked(ticket, request))

    def hear(self, command):
        world = self.world
        match command:
            case requests.Offer() if self.rng.random() < 0.8:
                sound = [name for name in command.strategies if not world.harmless or name == "retry"]
                strategy = self.rng.choice([*sound, "exit"])
                self.meddled = True
                world.later(self.rng.random() * 3, self.ask, requests.ChooseRequest(command.number, strategy))
            case Notice(text) if text.endswith("training continues"):
                self.paused_at = None
            case Settled(ticket, answer):
                request, floor, reports = self.open.pop(ticket)
                if not isinstance(answer, requests.Result):
                    return
                self.done.append(type(request).__name__)
                if isinstance(request, requests.PauseRequest) and not world.loss:
                    self.paused_at = answer.step
                elif isinstance(request, requests.SaveRequest | requests.SaveAndStopRequest) and world.job.state.layout:
                    assert world.disk.get(answer.step) == GOOD or world.damaged, "a save was claimed falsely"
                    assert answer.step >= floor or len(world.reports) > reports or world.excuse, "an old step was saved"

    def check_settled(self):
        assert not self.open, "a request was never answered"
