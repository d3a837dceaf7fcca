"""What the GPU's kernels and products are made of: instructions, tiles, types and a graph's branches."""

import re

import numpy as np
import pytest
from scipy import sparse

from gpunn import SGD, MLPClassifier, Network
from tests.support import REFERENCE, assert_close, needs_counters, problem

pytestmark = pytest.mark.gpu
work = pytest.importorskip("bench.gpu_work")


@pytest.fixture
def has_bfloat16():
    if int(work.cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has no bfloat16")


@pytest.mark.parametrize(("precision", "elements"), [("float32", 4), ("bfloat16", 8)])
def test_relu_moves_16_bytes_a_thread_in_few_instructions_and_no_division(precision, elements, has_bfloat16):
    """With a thread for each number and a division for its place, these take over 100."""
    for source, loads in zip(work.relu_kernels(precision), (1, 2)):
        compiled = source.compiled(90)
        accesses = re.findall(r"\b(ld|st)\.global\.(?:v(\d)\.)?\w(\d+)", compiled.ptx)
        bits = [(kind, int(count or 1) * int(width)) for kind, count, width in accesses]
        assert bits == [("ld", 128)] * loads + [("st", 128)]
        assert not re.search(r"\b(div|rem)\.", compiled.ptx)
        assert 2 < compiled.instructions() / elements <= 16


def test_every_kind_of_kernel_compiles_for_old_and_new_cards_and_stays_in_registers():
    X, labels = problem(8, 3, 33, "cross_entropy")
    layers = {"embedding": 1, "layer_norm": True, "activation": "silu", "dropout": 0.1, "max_grad_norm": 1.0}
    model = MLPClassifier(4, max_iter=1, device="cuda", engine="eager", standardize=True, **layers)
    many_outputs = Network([3, 33], device="cuda", engine="eager")
    sources = work.kernel_sources(
        lambda: (model.fit(X, labels % 2), many_outputs.fit(sparse.csr_array(X), labels, 1))
    )
    assert len(sources) > 12
    for source in sources:
        for architecture in (75, 120):
            compiled = source.compiled(architecture)
            assert compiled.instructions() > 10
            assert compiled.local_bytes() == 0
            assert not compiled.has_atomics()


def test_the_row_of_ones_takes_no_tile_of_a_wide_gradient():
    assert work.gradient_tiles([512, 512, 10]) == [(4, 4), (4, 1)]
    assert work.gradient_tiles([500, 20]) == [(4, 1)]


@needs_counters
def test_biases_that_maps_sum_take_no_launch():
    step = work.step_counts([512, 512, 10], 8)
    assert step["kernels"] + step["gemms"] == 5 * 2


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([512, 510, 3], {"dropout": 0.2}),  # softmax's δ is summed by the next layer's map
        ([511, 2], {"loss": "huber"}),  # by the map that adds to the loss too
        ([512, 2], {}),  # no map follows softmax, so the product keeps the bias
        ([2, 512, 2], {"layer_norm": True, "activation": "tanh"}),
    ],
)
def test_biases_that_maps_sum_are_right(sizes, options):
    X, T = problem(21, sizes[0], sizes[-1], options.get("loss", "cross_entropy"))
    results = []
    for where in ({"device": "cuda", "engine": "graph"}, REFERENCE):
        net = Network(sizes, random_state=0, precision="float64", **options, **where)
        results.append([np.array(net.fit(X, T, 1, 11, SGD(0.1)).loss), *net.theta])
    assert_close(*results)


def test_under_bfloat16_only_the_logits_and_the_gradient_are_stored_in_float32(has_bfloat16):
    products = work.products(lambda: work.fitter([5, 9, 9, 3], 8, precision="bfloat16", engine="eager")(1))
    assert {array.dtype.name for a, b, _ in products for array in (a, b)} == {"bfloat16"}
    forward, errors, gradients = ["bfloat16", "bfloat16", "float32"], ["bfloat16"] * 2, ["float32"] * 3
    assert [out.dtype.name for _, _, out in products] == forward + errors + gradients


@needs_counters
@pytest.mark.parametrize("layers", [1, 2, 4])
def test_in_a_graph_only_the_first_layers_gradient_product_holds_a_step_up(layers):
    assert work.chain_a_step([3] * (layers + 1), 8) == 5 * layers - (layers - 1)
