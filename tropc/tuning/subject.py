"""A graph on one vector unit, with its contractions known by their keys. Equal layers share a plan."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tropc.ir.choice import Choice, Plan
from tropc.ir.graph import Graph, Port
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import Contraction, Operation
from tropc.passes.lower import lower
from tropc.passes.placement import Placement
from tropc.passes.slicing import Sliced, sliced_layouts
from tropc.passes.words import in_words
from tropc.tuning.candidates import Site
from tropc.tuning.keys import Key, keys_of

Plans = Mapping[Key, Plan]


class Subject:
    def __init__(self, graph: Graph, unit: VectorUnit) -> None:
        self.graph, self.unit, self._keys, self._users = graph, unit, keys_of(graph), graph.users()
        self._numbers = dict(zip(graph.operations, graph.layer_numbers(graph.operations), strict=True))
        self._closing = len(graph.layers())
        self.operations: dict[Key, list[Contraction]] = defaultdict(list)
        for op, key in self._keys.items():
            self.operations[key].append(op)

    def with_plans(self, plans: Plans) -> Graph:
        def planned(op: Operation) -> Operation:
            if isinstance(op, Contraction) and (plan := plans.get(self._keys[op])):
                return replace(op, choice=Choice(plan, self.unit))
            return op

        return replace(self.graph, operations=tuple(map(planned, self.graph.operations)))

    def sites(self, plans: Plans) -> dict[Key, list[Site]]:
        found, keys = defaultdict(list), iter(self._keys.values())

        def arrange(op: Contraction, placement: Placement, unit: VectorUnit) -> Sliced:
            arranged = sliced_layouts(op, placement, unit)
            found[next(keys)].append(Site(op, placement, unit, *arranged))
            return arranged

        lower(in_words(self.with_plans(plans), self.unit), self.unit, arrange=arrange)
        return found

    def applicable(self, plans: Plans) -> dict[Key, Plan]:
        """Those that every layer with the key follows to the letter, beside the others that remain."""
        remaining = {key: plan for key, plan in plans.items() if key in self.operations}
        while remaining:
            sites = self.sites(remaining)
            followed = {k: plan for k, plan in remaining.items() if all(s.plan == plan for s in sites[k])}
            if followed == remaining:
                break
            remaining = followed
        return remaining

    def names(self, key: Key) -> list[str]:
        return list(dict.fromkeys(op.name for op in self.operations[key]))

    def layers(self, key: Key, *, with_readers: bool = False) -> set[int]:
        """Their numbers. Readers see a result's layout: all as far as the next contractions."""
        reached: set[Operation] = set(self.operations[key])
        numbers, waiting = set(), list(reached) if with_readers else []
        while waiting:
            for user in self._users[waiting.pop().output]:
                if isinstance(user, Port):
                    numbers.add(self._closing)
                elif user not in reached:
                    reached.add(user)
                    waiting += [] if isinstance(user, Contraction) else [user]
        return numbers | {self._numbers[op] for op in reached}
