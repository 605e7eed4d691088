"""Lifting on what PyTorch's exporters really write."""

import numpy as np
import onnx
import pytest

from tests.conftest import reference_file
from tests.spellings import SPELLINGS, assert_same_results, export, imported, selections, tropical_layers
from tropc.ir.operations import Convolution
from tropc.ir.reference import run_graph
from tropc.passes.lifting import lift
from tropc.pipeline import load_graph

# The contractions in each file. A compound or parallel layer is two.
SAMPLES = {
    "dense_maxplus_minplus_dynamo": 2,
    "funfold_amin_sum_legacy": 1,
    "funfold_max_dilated_dynamo": 1,
    "kornia_dilation_convolution_dynamo": 1,
    "kornia_erosion_unfold_dynamo": 1,
    "otcnn_lenet_compound2p_dynamo": 4,
    "otcnn_maxpmin1d_dynamo": 1,
    "otcnn_minpmax3d_dynamo": 1,
    "otcnn_minps2d_dynamo": 1,
    "otcnn_papernet_dynamo": 2,
    "otcnn_papernet_dynbatch_dynamo": 2,
    "otcnn_parallel1p_dynamo": 2,
    "otcnn_resblock_dynamo": 2,
    "semiconv_max_view_dynamo": 1,
    "shift_maximum_sum_legacy": 1,
}


def sample(name):
    return reference_file(f"models/exported/{name}.onnx")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_is_lifted_and_matches_its_stored_output(name):
    graph, stored = load_graph(sample(name)), np.load(sample(name).with_suffix(".npz"))
    batches = stored["x"][:, None] if graph.inputs[0].batched else [stored["x"]]
    found = np.concatenate([run_graph(graph, [x])[0] for x in batches])
    np.testing.assert_allclose(found, stored["y"], rtol=1e-5, atol=1e-5)
    assert len(tropical_layers(graph)) == SAMPLES[name]
    assert not selections(graph)
    assert not graph.near_misses


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.startswith(("funfold", "kornia", "semi"))])
def test_a_lone_layer_is_one_bare_convolution(name):
    graph = load_graph(sample(name))
    (layer,) = graph.operations
    assert isinstance(layer, Convolution)
    assert layer.x is graph.inputs[0].value


def test_kornias_guard_against_nan_is_honoured():
    graph = imported(onnx.load(sample("kornia_dilation_convolution_dynamo")))
    assert_same_results(graph, lift(graph))


@pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_lifted(name, dynamo):
    spelling = SPELLINGS[name]
    graph = imported(export(spelling, dynamo))
    lifted = lift(graph)
    assert [layer.kind for layer in tropical_layers(lifted)] == [spelling.kind] * spelling.layers
    assert not selections(lifted)
    assert not lifted.near_misses
    assert_same_results(graph, lifted, spelling.sums)


def test_views_that_restore_the_usual_axis_order_are_dropped():
    lifted = lift(imported(export(SPELLINGS["unfold_with_merged_batch"], dynamo=False)))
    assert [type(operation) for operation in lifted.operations] == [Convolution]
