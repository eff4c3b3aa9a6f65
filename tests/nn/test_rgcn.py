import copy

import pytest
import torch

from kgfast.nn import DRGCNConv, RGCNConv
from tests.ops.references import assert_near, compute_gradients
from tests.ops.test_relational import compute_reference, create_inputs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("inputs", ["dense", "none", "ids", "pair"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_bases": 2, "aggr": "add"},
        {"num_blocks": 2},
        {"aggr": "max"},
        {"aggr": "max", "num_bases": 2},
        {"root_weight": False, "bias": False, "flow": "target_to_source"},
    ],
)
def test_equals_pytorch_geometric(device, inputs, options):
    if ("num_blocks" in options and inputs in ("none", "ids")) or (
        "flow" in options and inputs == "pair"
    ):
        pytest.skip("PyTorch Geometric has no such form")
    channels = (8, 5) if inputs == "pair" else 8
    reference_layer = (
        pytest.importorskip("torch_geometric.nn").RGCNConv(channels, 6, 3, **options).to(device)
    )
    layer_under_test = RGCNConv(channels, 6, 3, **options).to(device)
    for weight in reference_layer.parameters():
        weight.data.normal_()
    layer_under_test.load_state_dict(reference_layer.state_dict())
    x = {
        "dense": torch.randn(8, 8, device=device),
        "none": None,
        "ids": torch.randint(8, (8,), device=device),
        "pair": (torch.randn(8, 8, device=device), torch.randn(10, 5, device=device)),
    }[inputs]
    edges, results = create_inputs(device, 8, 40, 3), []
    for layer in (layer_under_test, reference_layer):
        out = layer(x, *edges)
        results.append([out, *compute_gradients(out.square().sum(), list(layer.parameters()))])
    assert_near(*results)
    assert_near(
        [layer_under_test(x, *edges, wanted=torch.tensor([5, 1], device=device))], [out[[5, 1]]]
    )


def test_the_plan_is_kept_until_the_edges_change():
    layer, x, (index, types) = RGCNConv(4, 4, 3), torch.randn(8, 4), create_inputs("cpu", 8, 40, 3)
    with torch.inference_mode():
        layer(x, index, types)
    plan = layer._plans._plan
    layer(x, index.clone(), types).sum().backward()
    assert layer._plans._plan is plan
    index.numpy()[1, :20] = 7  # which torch's version counter does not see
    assert_near([layer(x, index, types)], [copy.deepcopy(layer)(x, index, types)])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_drgcn_adds_the_description_term(device, is_sparse):
    layer, edges = (
        DRGCNConv(8, 4, 3, 5, text_aggr="sum").to(device),
        create_inputs(device, 8, 40, 3),
    )
    text = torch.randn(8, 5, device=device).relu()
    identities = (
        compute_reference(*edges, torch.eye(8, device=device), layer.weight, None, "mean")
        + layer.root
    )
    expected = (
        identities
        + compute_reference(*edges, text, layer.text_weight, None, "sum")
        + text @ layer.text_root
    )
    out = layer(None, *edges, text.to_sparse() if is_sparse else text)
    assert_near([out], [expected])
    leaves = [layer.text_weight, layer.text_root, layer.weight]
    assert_near(*(compute_gradients(result.square().sum(), leaves) for result in (out, expected)))


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("num_bases", [None, 2])
def test_a_gradient_penalty_has_the_right_gradients(device, is_dense, num_bases):
    layer = RGCNConv(8, 4, 3, num_bases, root_weight=False, bias=False).to(device)
    edges, x = create_inputs(device, 8, 40, 3), torch.randn(8, 8, device=device, requires_grad=True)
    leaves = [*layer.parameters(), *[x] * is_dense]
    features = x if is_dense else torch.eye(8, device=device)
    results = []
    for out in (
        layer(x if is_dense else None, *edges),
        compute_reference(*edges, features, layer.weight, layer.comp, "mean"),
    ):
        # The first term's upstream gradient is constant, and the second's is not.
        first_order = torch.autograd.grad(out.sum() + out.sin().sum(), leaves, create_graph=True)
        results.append(compute_gradients(sum(part.square().sum() for part in first_order), leaves))
    assert_near(*results)


@pytest.mark.parametrize("wanted", [None, torch.tensor([5, 1])])
@pytest.mark.parametrize("kind", ["dense", "identity", "text"])
def test_a_layer_with_a_plan_compiles_and_exports(kind, wanted):
    edges, x = create_inputs("cpu", 8, 40, 3), None if kind == "identity" else torch.randn(8, 8)
    if kind == "text":
        layer, options = DRGCNConv(8, 4, 3, 5), {"text": torch.randn(8, 5), "wanted": wanted}
        plan = layer.create_plans(x, *edges, **options)
    else:
        layer, options = RGCNConv(8, 4, 3, num_bases=2), {"wanted": wanted}
        plan = layer.create_plan(x, *edges, **options)
    expected, leaves = layer(x, *edges, **options), list(layer.parameters())
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, plan, **options)
    exported = torch.export.export(layer, (x, plan), options).module()(x, plan, **options)
    assert_near([compiled, exported], [expected, expected])
    assert_near(*(compute_gradients(out.square().sum(), leaves) for out in (compiled, expected)))


def test_a_plan_for_other_nodes_is_refused():
    layer, x, edges = RGCNConv(8, 4, 3), torch.randn(8, 8), create_inputs("cpu", 8, 40, 3)
    with pytest.raises(ValueError, match="other target nodes"):
        layer(x, layer.create_plan(x, *edges, wanted=torch.tensor([5])))
