"""Find plans that beat the cost model's, by building and timing the whole model.

A trial changes all layers that do not disturb each other, and takes turns with the best bundle so far. Every
few trials, the winners are built together and timed afresh. They are adopted only if they win again, and if
the whole is then no slower than before, nor than by default.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tropc.errors import CheckFailedError
from tropc.formatting import scaled
from tropc.ir.choice import Plan
from tropc.ir.graph import Graph
from tropc.tuning.candidates import Candidate, Queue
from tropc.tuning.keys import Key
from tropc.tuning.subject import Plans, Subject

LEAST_GAIN = 0.02  # two loads of one bundle can differ by nearly this
LEAST_SHARE = 0.01  # of the model's time, for a layer to be tuned
TURNS, _TRIALS_PER_ROUND = 5, 3
_MARGIN = 1.2  # on the last step's time, as the estimate of the next
_TOLERANCE = 1e-4  # of an output's largest magnitude, for sums in another order


class Loaded(Protocol):
    """A bundle on the device. Each method takes one short turn, and gives the least seconds in it."""

    outputs: list[np.ndarray]

    def layer_seconds(self) -> np.ndarray:
        """Of each layer, and last of the copies to outputs."""

    def model_seconds(self) -> float: ...


@dataclass(frozen=True)
class _Win:
    key: Key
    plan: Plan
    layers: set[int]
    seconds: float  # that it saves


def wins(before: np.ndarray, after: np.ndarray) -> bool:
    """By more than the noise, which is how far the median turn of either lies from its quickest."""
    noise = max(np.median(turns) - turns.min() for turns in (before, after))
    return bool(before.min() - after.min() > max(noise, LEAST_GAIN * before.min()))


def _agree(got: np.ndarray, want: np.ndarray) -> bool:
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)


def layer_turns(*bundles: Loaded) -> np.ndarray:
    """As [bundle, turn, layer]."""
    return np.array([[bundle.layer_seconds() for bundle in bundles] for _ in range(TURNS)]).swapaxes(0, 1)


def _over(layers: Collection[int], turns: np.ndarray) -> np.ndarray:
    return turns[..., sorted(layers)].sum(-1)


def _apart(found: Iterable[_Win]) -> list[_Win]:
    """The largest that were measured on different layers."""
    kept: list[_Win] = []
    for win in sorted(found, key=lambda win: -win.seconds):
        if not any(win.layers & other.layers for other in kept):
            kept.append(win)
    return kept


class Search:
    """`load` builds a graph and puts it on the device. `keep` gets the plans after each verdict."""

    def __init__(
        self,
        subject: Subject,
        load: Callable[[Graph], Loaded],
        default: Loaded,
        keep: Callable[[Plans], None] = lambda _: None,
        say: Callable[[str], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._subject, self._load, self._keep, self._say, self._clock = subject, load, keep, say, clock
        self.default = self.best = default
        self.plans: Plans = {}
        self.queues: dict[Key, Queue] = {}
        self._standing: dict[Key, float] = {}  # the adopted plan's time, as a share of the queue's first
        self._moved: set[Key] = set()
        self._step_seconds = self._default_seconds = self._best_seconds = 0.0

    @contextmanager
    def _step(self) -> Iterator[None]:
        start = self._clock()
        yield
        self._step_seconds = self._clock() - start

    def _has_time(self, steps: int, deadline: float) -> bool:
        return self._clock() + steps * self._step_seconds * _MARGIN <= deadline

    def _loaded(self, plans: Plans) -> Loaded | None:
        try:
            loaded = self._load(self._subject.with_plans(plans))
        except CheckFailedError:
            self._say("Dropped a trial that failed the audit")
            return None
        if all(map(_agree, loaded.outputs, self.default.outputs)):
            return loaded
        self._say("Dropped a trial whose results differ from the default's")
        return None

    def _adopt_if_no_slower(self, plans: Plans, loaded: Loaded, *, are_stored: bool = False) -> bool:
        """Stored plans have been confirmed before, so noise alone must not cost them their place."""
        bundles = self.default, self.best, loaded
        default, best, new = np.array([[each.model_seconds() for each in bundles] for _ in range(TURNS)]).T
        if wins(new, default) if are_stored else new.min() > min(default.min(), best.min()):
            return False
        self.plans, self.best = plans, loaded
        self._default_seconds, self._best_seconds = default.min(), new.min()
        return True

    def _resume(self, stored: Plans, deadline: float) -> bool:
        """Without the time to judge them, stored plans stay as they are."""
        if not self._has_time(1, deadline):
            return False
        if plans := self._subject.applicable(stored):
            with self._step():
                loaded = self._loaded(plans)
                holds = loaded and self._adopt_if_no_slower(plans, loaded, are_stored=True)
            verdict = "lose to the default, and are dropped" if loaded else "are dropped with it"
            self._say(f"The stored choices {'still hold' if holds else verdict}")
            self._keep(self.plans)
        return True

    def fill_queues(self, deadline: float, least_share: float = LEAST_SHARE) -> None:
        seconds, subject = layer_turns(self.best)[0].min(0), self._subject
        shares = {key: _over(subject.layers(key), seconds) / seconds.sum() for key in subject.operations}
        sites = subject.sites(self.plans)
        for key in sorted(shares, key=lambda key: -shares[key]):
            if shares[key] >= least_share and self._clock() < deadline:
                self.queues[key], self._standing[key] = Queue(sites[key][0]), 1.0

    def _next_trial(self) -> dict[Key, tuple[Candidate, set[int]]]:
        """The heaviest layers have the first pick."""
        trial, taken = {}, set[int]()
        for key, queue in self.queues.items():
            if candidate := queue.peek():
                # An adopted plan may itself have moved the result.
                layers = self._subject.layers(key, with_readers=candidate.moves_result or key in self._moved)
                if not layers & taken:
                    trial[key] = candidate, layers
                    taken |= layers
        return trial

    def _try(self, trial: dict[Key, tuple[Candidate, set[int]]]) -> Iterator[_Win]:
        loaded = self._loaded(
            {**self.plans, **{key: candidate.plan for key, (candidate, _) in trial.items()}}
        )
        turns = layer_turns(self.best, loaded) if loaded else None
        for key, (candidate, layers) in trial.items():
            if turns is None:
                self.queues[key].record(candidate, math.inf)
                continue
            before, after = _over(layers, turns)
            saved, own = before.min() - after.min(), _over(self._subject.layers(key), turns[0]).min()
            self.queues[key].record(candidate, self._standing[key] * max(0.1, 1 - saved / own) if own else 1)
            if wins(before, after):
                yield _Win(key, candidate.plan, layers, saved)

    def _confirm(self, found: Sequence[_Win], deadline: float) -> None:
        """If some do not win again, the others get a build of their own."""
        while found:
            with self._step():
                plans = self._subject.applicable({**self.plans, **{win.key: win.plan for win in found}})
                if not (loaded := self._loaded(plans)):
                    return
                turns = layer_turns(self.best, loaded)
                again = [w for w in found if plans.get(w.key) == w.plan and wins(*_over(w.layers, turns))]
                if len(again) == len(found) and self._adopt_if_no_slower(plans, loaded):
                    self._keep(plans)
                    for win in found:
                        self._standing[win.key] = self.queues[win.key].measured[win.plan]
                        self._moved |= {win.key} if win.layers != self._subject.layers(win.key) else set()
                    return
            fewer = again if len(again) < len(found) else found[: len(found) // 2]
            found = fewer if self._has_time(1, deadline) else []

    @property
    def _timed(self) -> int:
        return sum(len(queue.measured) for queue in self.queues.values())

    @property
    def outcome(self) -> str:
        if not self._subject.operations:
            return "the model has no convolution or product to tune"
        tried = f"{self._timed} candidate{'s' * (self._timed != 1)} timed"
        if not self.plans:
            return f"{tried}; no gain confirmed"
        return (
            f"{tried}; the model takes {scaled(self._best_seconds, 's')}, "
            f"against {scaled(self._default_seconds, 's')} by default"
        )

    def explore(self, deadline: float, most_trials: float = math.inf) -> list[_Win] | None:
        """None if no trial was left, or no time. Some is kept back for one more build."""
        found, trials = list[_Win](), 0
        while trials < most_trials and self._has_time(2, deadline) and (trial := self._next_trial()):
            with self._step():
                found += self._try(trial)
            trials += 1
            self._say(self.outcome)
        return found if trials else None

    def run(self, stored: Plans, deadline: float, build_seconds: float) -> bool:
        """Whether the candidates ran out before the time. It starts nothing that should end past it."""
        self._step_seconds = build_seconds
        if not self._resume(stored, deadline):
            return False
        self.fill_queues(deadline)
        while (found := self.explore(deadline, _TRIALS_PER_ROUND)) is not None:
            self._confirm(_apart(found), deadline)
        is_complete = self._clock() < deadline and not self._next_trial()
        if not self.plans and (self._timed or is_complete):  # that the default is best is a verdict too
            self._keep({})
        return is_complete
