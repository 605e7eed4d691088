"""The paper's claims, on the PyTorch layer."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard

from tests import formulas
from tests.random_transforms import SEMIRINGS, random_radices
from tropc import TropcError
from tropc.nn import CSPNN, TropicalConv2d
from tropc.nn.cspnn import compose, decompose, factorise
from tropc.nn.cspnn.transform import staged

IN_RADICES, OUT_RADICES = [(2, 3), (3, 2), (2, 2)], [(2, 3), (2, 2), (3, 2)]


def layer_with(inputs=IN_RADICES, outputs=OUT_RADICES, **options):
    sizes = (np.prod(radices, 0).tolist() for radices in (inputs, outputs))
    return CSPNN(*sizes, in_radices=inputs, out_radices=outputs, **options)


def sparse_images(count, size=(12, 12), seed=0):
    random = np.random.default_rng(seed)
    return torch.tensor(random.normal(size=(count, *size)) * (random.random((count, *size)) > 0.6)).float()


def winners(layer, images):
    return torch.stack(torch.unravel_index(layer.scores(images).flatten(1).argmax(1), layer.out_size), 1)


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_the_stages_equal_the_product_along_each_path(semiring, planes):
    random = np.random.default_rng(0)
    for _ in range(12):
        layer = layer_with(*random_radices(random), planes=planes, semiring=semiring).requires_grad_(False)
        x, weights = torch.randn(2, *layer.in_size), [w.numpy() for w in layer.weights]
        want = formulas.cspnn(x.numpy(), weights, semiring)
        np.testing.assert_allclose(staged(x, list(layer.weights), semiring), want, atol=2e-5)
        np.testing.assert_allclose(layer(x), want, atol=2e-5)
        matrix = formulas.cspnn_matrix(weights, semiring)
        np.testing.assert_allclose(layer.basis().permute(2, 3, 0, 1), matrix, atol=1e-6)


def test_hadamard_kernels_give_the_walsh_hadamard_transform():
    layer, kernel = CSPNN(16, 16).requires_grad_(False), torch.tensor(hadamard(2))
    for weight in layer.weights:
        weight.copy_(torch.einsum("av,bw->abvw", kernel, kernel))
    x, matrix = torch.randint(-9, 9, (16, 16)).float(), torch.tensor(hadamard(16)).float()
    assert torch.equal(layer(x), matrix @ x @ matrix)


def ordered_factorisations(size, count):
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    return [factors for factors in itertools.product(divisors, repeat=count) if math.prod(factors) == size]


def widths_and_terms(size, points, count):
    """Of each layer along one axis, for every choice of radices."""
    pairs = list(
        itertools.product(ordered_factorisations(size, count), ordered_factorisations(points, count))
    )
    return (
        np.array([[math.prod(p[m:]) * math.prod(g[: m + made]) for m in range(count)] for p, g in pairs])
        for made in (0, 1)
    )


@pytest.mark.parametrize(
    ("in_size", "out_size"), [((8, 8), (8, 8)), ((12, 7), (4, 6)), ((5, 9), (10, 3)), ((7, 7), (7, 7))]
)
def test_the_chosen_radices_need_the_fewest_operations_that_keep_the_rank(in_size, out_size):
    fewest, rank = math.inf, min(math.prod(in_size), math.prod(out_size))
    for count in range(1, 6):
        (wy, ty), (wx, tx) = map(widths_and_terms, in_size, out_size, [count] * 2)
        fewest = min(fewest, (ty @ tx.T)[(wy[:, None] * wx).min(-1) >= rank].min())
    layer = CSPNN(in_size, out_size, dtype=torch.float64)
    assert sum(weight.numel() for weight in layer.weights) == fewest
    matrix = layer.basis().flatten(2).flatten(0, 1)
    assert torch.linalg.matrix_rank(matrix) == rank


def test_powers_of_two_primes_and_single_points_are_factorised():
    assert factorise(64, 64) == (((2, 2),) * 6,) * 2
    assert sorted(factorise(61, 61)[0]) == [(1, 61), (61, 1)]
    assert factorise(1, 1) == (((1, 1),),) * 2
    assert CSPNN(28, 10, capacity=20).capacity >= 20 > CSPNN(28, 10).capacity


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_gradients_match_finite_differences(semiring, planes):
    torch.manual_seed(0)
    layer = layer_with([(2, 1), (2, 3)], [(1, 2), (2, 2)], planes=planes, semiring=semiring).double()
    names, weights = zip(*layer.named_parameters(), strict=True)

    def call(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), x)

    assert torch.autograd.gradcheck(call, (torch.randn(2, 4, 3).double().requires_grad_(), *weights))


def test_it_trains_behind_a_tropical_layer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(TropicalConv2d(1, 2, 3, padding=1), CSPNN(8, 4))
    x, target = torch.randn(4, 1, 8, 8), torch.randn(4, 2, 4, 4)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append((model(x) - target).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 5
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("semiring", ["linear", "max"])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [*itertools.product([torch.float32], [1e-25, 1, 1e25]), (torch.float64, 1e-200), (torch.float64, 1e200)],
)
def test_any_image_is_reconstructed(semiring, dtype, scale):
    images = sparse_images(6, (64, 48)).to(dtype) * scale
    images[0], images[1, :32], images[2] = 0, 0, images[2].sign()
    radices = factorise((64, 48), (64, 48))[0]
    error = (compose(decompose(images, radices, semiring=semiring), semiring) - images).abs()
    assert (error <= 1e-6 * (images.abs() if semiring == "linear" else images.abs().max())).all()


@pytest.mark.parametrize(
    "given",
    [
        lambda images: np.flip(np.flip(images).copy()),
        lambda images: images.astype(">f4"),
        lambda images: np.broadcast_to(images, images.shape),
        lambda images: images.astype(np.uint16),
        lambda images: list(torch.from_numpy(images)),
        list,
    ],
)
@pytest.mark.filterwarnings("error")
def test_images_may_be_any_array_or_a_list(given):
    images = np.arange(48, dtype=np.float32).reshape(3, 4, 4)
    torch.testing.assert_close(decompose(given(images), [2, 2]), decompose(images, [2, 2]))


@pytest.mark.parametrize(
    ("filter", "value"), [("mean", 4), ("median", 2.5), ("rms", 28.5**0.5), (lambda b: b.amax((-2, -1)), 10)]
)
def test_each_filter_reduces_a_block_to_its_value(filter, value):
    image = torch.tensor([[1.0, 2.0], [3.0, 10.0]]).repeat(2, 3)
    fine, coarse = decompose(image, [(2, 2), (2, 3)], filter)
    torch.testing.assert_close(coarse, torch.full((1, 1, 2, 3), float(value)))
    torch.testing.assert_close(compose([fine, coarse]), image)


@pytest.mark.parametrize(
    ("filter", "block", "message"),
    [
        ("mean", [[1, -1], [2, -2]], "would lose them; use filter='rms'"),
        ("median", [[0, 0], [0, 5]], "would lose them; use filter='rms'"),
        (lambda b: b.mean((-2, -1)) * 1e-60, [[1, 2], [3, 4]], "would lose data; use filter='rms'"),
        (lambda b: b.mean((-2, -1)) * torch.nan, [[1, 2], [3, 4]], "would lose data"),
        (lambda b: b.mean(-1), [[1, 2], [3, 4]], "last two axes"),
        ("mode", [[1, 2], [3, 4]], "filter must be one of"),
    ],
)
def test_a_filter_that_would_lose_data_is_refused(filter, block, message):
    with pytest.raises(TropcError, match=message):
        decompose(np.tile(block, (2, 2)), [2, 2], filter)


@pytest.mark.parametrize(("planes", "capacity"), [(False, 2 * 3), (True, 12 * 12)])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_up_to_the_capacity_every_image_scores_highest_at_its_own_point(semiring, planes, capacity):
    layer, images = layer_with(planes=planes, semiring=semiring), sparse_images(capacity + 1)
    assert layer.capacity == capacity
    with pytest.raises(TropcError, match="larger out_size" if planes else "planes=True"):
        layer.attune(images)
    assert not layer.occupied.any()

    points = layer.attune(images[:-1])
    assert torch.equal(winners(layer, images[:-1]), points)
    x, templates = torch.randn(12, 12), images[:-1].flatten(1)
    gaps = x.flatten() - templates
    want = (
        templates @ x.flatten() / templates.norm(dim=1)
        if semiring == "linear"
        else gaps.amin(1) - gaps.amax(1)
    )
    torch.testing.assert_close(layer.scores(x)[points[:, 0], points[:, 1]], want, atol=2e-5, rtol=0)
    with pytest.raises(TropcError, match=f"capacity is {capacity}"):
        layer.attune(images[-1])


@pytest.mark.parametrize("planes", [False, True])
def test_one_more_image_disturbs_no_other(planes):
    layer, images, x = layer_with(planes=planes), sparse_images(5), torch.randn(12, 12)
    layer.attune(images[:3], [(0, 0), (7, 4), (10, 11)])
    before, held = layer(x), layer.occupied.clone()
    assert layer.attune(images[3]).tolist() == [1, 0]
    layer.attune(images[4], (5, 5))
    assert torch.equal(layer(x)[held], before[held])
    assert winners(layer, images).tolist() == [[0, 0], [7, 4], [10, 11], [1, 0], [5, 5]]


@pytest.mark.parametrize(
    ("planes", "points", "message"),
    [
        (True, [(1, 1), (0, 1)], r"\(0, 1\) would overwrite the image at \(0, 1\); choose a free point"),
        (True, [(1, 1), (1, 1)], "would overwrite"),
        (False, [(1, 1), (2, 4)], r"\(2, 4\) would overwrite the image at \(0, 1\); use planes=True"),
        (True, [(1, 1), (12, 0)], "points must be"),
        (True, [(1, 1), (-1, 0)], "points must be"),
        (True, [(1, 1)], "points must be"),
        (True, [(1, 1), (0.5, 0)], "points must be"),
    ],
)
def test_a_refused_point_leaves_the_layer_as_it_was(planes, points, message):
    layer, images = layer_with(planes=planes), sparse_images(3)
    layer.attune(images[0], (0, 1))
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(TropcError, match=message):
        layer.attune(images[1:], points)
    torch.testing.assert_close(dict(layer.state_dict()), before, rtol=0, atol=0)


def test_attuning_erases_a_random_start_but_not_trained_weights():
    layer, image = layer_with(), sparse_images(1)
    layer(image).sum().backward()
    torch.optim.SGD(layer.parameters(), 1e-3).step()
    with pytest.raises(TropcError, match=r"call clear\(\) first"):
        layer.attune(image)
    layer.clear()
    for each in (layer, layer_with().double(), layer_with(dtype=torch.float64).float()):
        each.attune(image)
        assert each(image).count_nonzero() == 1


def test_training_that_keeps_the_sum_of_the_weights_is_not_erased():
    for seed in range(10):
        torch.manual_seed(seed)
        layer = CSPNN(2, (1, 2), semiring="max")
        layer(torch.randn(2, 2)).log_softmax(1)[0, 0].backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
        with pytest.raises(TropcError, match=r"call clear\(\) first"):
            layer.attune(torch.rand(2, 2))


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_an_empty_point_never_wins(semiring):
    layer, image = layer_with(planes=True, semiring=semiring), torch.rand(12, 12) + 1
    layer.attune(image, (5, 7))
    restored = layer_with(planes=True, semiring=semiring)
    restored.load_state_dict(layer.state_dict())
    assert winners(restored, torch.stack([-image, torch.zeros(12, 12)])).tolist() == [[5, 7]] * 2


@pytest.mark.parametrize(
    ("ordering", "numbers", "without_planes"),
    [
        ("columns", np.arange(24).reshape(6, 4).T, [[0, 2, 4], [1, 3, 5]]),
        ("rows", np.arange(24).reshape(4, 6), [[0, 1, 2], [3, 4, 5]]),
        (
            "circular",
            [[0, 2, 4, 12, 14, 16], [1, 3, 5, 13, 15, 17], [6, 8, 10, 18, 20, 22], [7, 9, 11, 19, 21, 23]],
            [[0, 2, 4], [1, 3, 5]],
        ),
    ],
)
def test_the_orderings_place_image_numbers(ordering, numbers, without_planes):
    for planes, want in ((True, np.array(numbers)), (False, np.array(without_planes))):
        layer = layer_with([(3, 3), (4, 4)], [(2, 3), (2, 2)], planes=planes, ordering=ordering)
        y, x = layer.attune(sparse_images(want.size)).T.numpy()
        assert want[y, x].tolist() == list(range(want.size))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: CSPNN(0, 4), "in_size"),
        (lambda: CSPNN(4, (2, 2, 2)), "out_size"),
        (lambda: CSPNN(4, 4, semiring="sum"), "semiring"),
        (lambda: CSPNN(4, 4, ordering="spiral"), "ordering"),
        (lambda: CSPNN(4, 4, dtype=torch.int32), "floating-point"),
        (lambda: decompose(torch.ones(4, 4), [2, 2], dtype=torch.int32), "floating-point"),
        (lambda: CSPNN(4, 4, capacity=17), "raise out_size"),
        (lambda: CSPNN(4, 4, in_radices=[2, 2]), "out_radices"),
        (lambda: CSPNN(4, 4, in_radices=[2, 3], out_radices=[2, 2]), r"multiply to \(6, 6\)"),
        (lambda: CSPNN(4, 4, in_radices=[2, 2], out_radices=[4]), "fill up"),
        (lambda: CSPNN(512, 512, planes=True), "leave out the planes"),
        (lambda: CSPNN(4, 4)(torch.zeros(4, 5)), r"\[\.\.\., 4, 4\]"),
        (lambda: CSPNN(4, 4)(torch.zeros(4, 4), [1]), "points must be a tensor"),
        (lambda: CSPNN(4, 4)(torch.zeros(4, 4), torch.tensor([16])), r"in \(4, 4\)"),
        (lambda: CSPNN(4, 4).attune(torch.zeros(4, 4)), "all zeros"),
        (lambda: CSPNN(4, 4).attune(torch.full((4, 4), torch.nan)), "NaN"),
        (lambda: CSPNN(4, 4).attune(torch.ones(3, 4)), "images must be"),
    ],
)
def test_bad_arguments_are_refused(action, message):
    with pytest.raises(TropcError, match=message):
        action()
