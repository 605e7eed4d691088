"""The search, on a device whose times are made up, and whose clock moves only when it builds."""

import numpy as np
import pytest

from tropc.errors import CheckFailedError
from tropc.tuning.candidates import Queue
from tropc.tuning.search import Search, wins

BUILD_SECONDS = 2


class Device:
    """`seconds(plans)` takes the plans by their layers' names, and gives the times that differ from 1."""

    def __init__(self, subject, seconds, whole=lambda plans: 0, output=lambda plans: 1.0):
        self.seconds, self.whole, self.output = seconds, whole, output
        self.subject, self.now, self.kept, self.lines, self.built = subject, 0, [], [], []

    def load(self, graph):
        self.now += BUILD_SECONDS
        plans = {op.name: op.choice.plan for op in graph.operations if getattr(op, "choice", None)}
        self.built.append(plans)
        return Loaded(self, [first.name for first, *_ in graph.layers()], plans)

    def tune(self, seconds=20, stored=None):
        default = self.load(self.subject.graph)
        search = Search(
            self.subject, self.load, default, self.kept.append, self.lines.append, lambda: self.now
        )
        self.is_complete = search.run(stored or {}, seconds, BUILD_SECONDS)
        return {self.subject.names(key)[0]: plan for key, plan in search.plans.items()}


class Loaded:
    def __init__(self, device, names, plans):
        self.device, self.names, self.plans = device, names, plans
        self.outputs = [np.float32([device.output(plans)])]

    def layer_seconds(self):
        changed = self.device.seconds(self.plans)
        return np.array([*(changed.get(name, 1) for name in self.names), 0], float)

    def model_seconds(self):
        return self.layer_seconds().sum() + self.device.whole(self.plans)


@pytest.fixture(scope="module")
def key(subject):
    return next(key for key in subject.operations if subject.names(key) == ["wide"])


@pytest.fixture(scope="module")
def rival(subject, key):
    """The first plan that is tried for the layer `wide`."""
    return Queue(subject.sites({})[key][0]).peek().plan


def taking(seconds, rival):
    return lambda plans: {"wide": seconds} if plans.get("wide") == rival else {}


def test_a_quicker_plan_is_adopted_and_kept(subject, key, rival):
    device = Device(subject, taking(0.5, rival))
    assert device.tune(40) == {"wide": rival}
    assert device.kept == [{key: rival}]
    assert "takes 3.5 s, against 4 s by default" in device.lines[-1]


def test_a_gain_within_the_noise_is_none():
    steady, restless = np.ones(5), np.array([1, 1.2, 1.2, 1.3, 1.3])
    assert wins(steady, steady * 0.97) and wins(restless, steady * 0.7)
    assert not wins(steady, steady * 0.99)
    assert not wins(restless, steady * 0.9) and not wins(steady, restless * 0.9)


def test_a_plan_must_win_twice(subject, rival):
    def lucky_once(plans):
        is_first = sum(each.get("wide") == rival for each in device.built) == 1
        return taking(0.5 if is_first else 1, rival)(plans)

    device = Device(subject, lucky_once)
    assert device.tune(40) == {}
    assert sum(each.get("wide") == rival for each in device.built) == 2


def test_a_gain_that_slows_the_whole_is_dropped(subject, rival):
    assert Device(subject, taking(0.5, rival), whole=lambda plans: 0.6 * len(plans)).tune(40) == {}


def test_a_layout_answers_for_its_readers(subject):
    key = next(key for key in subject.operations if subject.names(key) == ["narrow"])
    moving = {each.plan for each in subject.sites({})[key][0].candidates() if each.moves_result}

    def seconds(for_reader):
        return lambda plans: {"narrow": 0.5, "wide": for_reader} if plans.get("narrow") in moving else {}

    assert Device(subject, seconds(1.2)).tune(200)["narrow"] in moving
    device = Device(subject, seconds(1.7))
    assert device.tune(200) == {}
    assert all("wide" not in plans for plans in device.built if plans.get("narrow") in moving)


def test_other_results_or_a_failed_audit_rule_a_plan_out(subject, rival):
    def failing(plans):
        if plans:
            raise CheckFailedError
        return 1.0

    for output, reason in ((lambda plans: 1 + len(plans) / 100, "results differ"), (failing, "audit")):
        device = Device(subject, taking(0.5, rival), output=output)
        assert device.tune() == {}
        assert reason in device.lines[0]


@pytest.mark.parametrize("seconds", [3, 9, 25])
def test_the_time_is_kept(subject, rival, seconds):
    device = Device(subject, taking(0.5, rival))
    device.tune(seconds)
    assert seconds - 3 * BUILD_SECONDS < device.now <= seconds
    assert not device.is_complete


def test_the_search_ends_when_nothing_is_left(subject):
    device = Device(subject, lambda plans: dict.fromkeys(plans, 3))
    assert device.tune(10_000) == {}
    assert device.is_complete and device.now < 200 and device.kept == [{}]


@pytest.mark.parametrize(("seconds", "stays"), [(0.5, True), (1.01, True), (2, False)])
def test_stored_plans_go_only_if_the_default_beats_them(subject, key, rival, seconds, stays):
    device = Device(subject, taking(seconds, rival))
    device.tune(6, {key: rival})
    assert device.kept == [{key: rival} if stays else {}]
    assert ("still hold" if stays else "lose to the default") in device.lines[0]


def test_stored_plans_stay_if_there_is_no_time_to_judge_them(subject, key, rival):
    device = Device(subject, taking(2, rival))
    device.tune(1, {key: rival})
    assert not device.kept
