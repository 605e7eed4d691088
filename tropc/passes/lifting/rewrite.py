"""Replace tropical layers spelled with ordinary operations by contractions.

Before:  t = moves(x) + w;  y = reductions(t), with masks, factors and moves anywhere between
After:   y = views(Convolution or MatMul(views(x), w))

Only if the fitted layer provably reads the same elements, nothing else needs its partial results, and it
combines no more terms than the operations that it replaces.
"""

from dataclasses import replace

from tropc.ir.graph import Graph, NearMiss
from tropc.ir.operations import Contraction, Operation, Value
from tropc.passes.lifting.misses import Miss, NotLifted
from tropc.passes.lifting.one_hot import spell_as_moves
from tropc.passes.lifting.recognise import recognise
from tropc.passes.lifting.regions import Structure
from tropc.passes.lifting.round_trips import drop_round_trips
from tropc.passes.lifting.steps import Action, Step


class _Search:
    """Works back from the outputs, so that the largest layer is tried first and its parts after it."""

    def __init__(self, graph: Graph) -> None:
        self.structure = Structure(graph)
        self.layers: dict[Value, list[Operation]] = {}
        self.misses: dict[Step, NearMiss] = {}  # by anchor
        self._passed_over: set[Step] = set()

        needed = {port.value for port in graph.outputs}
        for operation in reversed(graph.operations):
            if operation.output in needed:
                if step := self.structure.steps.get(operation.output):
                    self._try(step)
                needed.update(v for op in self.layers.get(operation.output, [operation]) for v in op.inputs)

    def _try(self, root: Step) -> None:
        if root in self._passed_over or not (root.reduces or root.action in (Action.CONCAT, Action.NEGATE)):
            return
        for anchor in self.structure.anchors(root):
            try:
                layer = recognise(self.structure, root, anchor)
            except NotLifted as failure:
                if failure.miss and root.selects:
                    self._note(root, anchor, failure.miss)
            else:
                self.layers[root.output] = layer.operations
                for step in layer.region.steps.values():
                    self.misses.pop(step, None)
                return

    def _note(self, root: Step, anchor: Step, miss: Miss) -> None:
        self.misses.setdefault(anchor, NearMiss(root.operation.name, miss.value))
        # The first few taps of an unrolled window are no layer. But repeated taps may be two layers.
        if root.action is Action.COMPARE and miss is not Miss.REPEATED_TAPS:
            self._passed_over.update(self.structure.chain(root)[1])


def lift(graph: Graph) -> Graph:
    respelled = spell_as_moves(graph)
    search = _Search(graph.spliced(respelled))
    # What was respelled for the search keeps its operation. The moves stay only where a layer reads them.
    kept = {value: moves[:-1] for value, moves in respelled.items()}
    results = [op.output for layer in search.layers.values() for op in layer if isinstance(op, Contraction)]
    lifted = drop_round_trips(graph.spliced(kept | search.layers), results)
    return replace(lifted, near_misses=(*graph.near_misses, *dict.fromkeys(reversed(search.misses.values()))))
