"""The process that folds constants, in the surroundings that programs give it."""

import signal
import sys
from contextlib import closing

import numpy as np
import onnx
import pytest

from tests.models import normal, parse
from tropc import TropcError
from tropc.frontend import evaluator
from tropc.pipeline import load_graph

SUM = onnx.helper.make_node("Einsum", ["a"], ["b"], equation="i->"), 20, {"a": np.float32([1, 2, 4])}


def test_neither_a_start_up_message_nor_a_handled_interrupt_disturbs_it(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Banner', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(evaluator.Evaluator(10, 2**30)) as folder:
        assert folder.run(*SUM) == [7]
        folder._process.send_signal(signal.SIGINT)
        assert folder.run(*SUM) == [7]


@pytest.mark.parametrize("executable", [None, "no-such-program", "true"])
def test_a_program_without_an_interpreter_folds_by_itself(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with closing(evaluator.Evaluator(10, 2**30)) as folder:
        assert folder.run(*SUM) == [7]


def test_its_death_ends_the_import_and_blames_no_other_node(save, tmp_path, monkeypatch):
    dying = tmp_path / "dying.py"
    dying.write_text(f"import os; os.write(1, {evaluator._READY!r}); os.kill(os.getpid(), 9)")
    monkeypatch.setattr(evaluator, "__file__", str(dying))
    body = 'a = Einsum <equation="i->"> (k)  b = Einsum <equation="i->"> (k)  y = Sum (x, a, b)'
    with pytest.raises(TropcError, match=r"node 'a' .*status -9[^\n]*$"):
        load_graph(save(parse(f"m (float[1] x) => (float[1] y) {{ {body} }}", k=normal(3))))
