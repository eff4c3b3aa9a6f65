import pytest
import torch

from kgfast.nn import RGATConv
from tests.ops.references import assert_near
from tests.ops.test_relational import create_inputs

MULTIPLICATIVE = {"attention_mode": "multiplicative-self-attention", "dim": 2}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 3, "num_bases": 2, "attention_mechanism": "within-relation"},
        {"heads": 2, "num_blocks": 2, "concat": False, "bias": False, "edge_dim": 3},
        {"heads": 2, "edge_dim": 3, "concat": False, **MULTIPLICATIVE},
        *({"mod": mod, "heads": 2} for mod in ("additive", "scaled", "f-additive", "f-scaled")),
        {"mod": "scaled", "heads": 2, **MULTIPLICATIVE},
    ],
)
def test_equals_pytorch_geometric(backend, options):
    reference = pytest.importorskip("torch_geometric.nn").RGATConv(8, 6, 3, **options).to(backend)
    for weight in reference.parameters():
        weight.data.normal_(std=0.3)
    layer = RGATConv(8, 6, 3, **options).to(backend)
    layer.load_state_dict(reference.state_dict())
    x, edges = (
        torch.randn(9, 8, device=backend, requires_grad=True),
        create_inputs(backend, 8, 40, 3),
    )
    edge_attr = torch.randn(40, 3, device=backend) if "edge_dim" in options else None
    results = []
    for module in (layer, reference):
        out, (_, attention) = module(x, *edges, edge_attr, return_attention_weights=True)
        leaves = [x, *(weight for _, weight in sorted(module.named_parameters()))]
        gradients = torch.autograd.grad(
            out.square().sum(), leaves, create_graph=True, materialize_grads=True
        )
        second_order = torch.autograd.grad(gradients[0].square().sum(), x)
        results.append([out, attention, *gradients, *second_order])
    assert_near(*results, 2e-4)


def test_size_limits_the_targets():
    layer, x, (index, types) = RGATConv(4, 4, 3), torch.randn(8, 4), create_inputs("cpu", 8, 40, 3)
    is_kept = index[1] < 3
    assert_near(
        [layer(x, index[:, is_kept], types[is_kept], size=(8, 3))], [layer(x, index, types)[:3]]
    )


def test_a_graph_without_edges_gives_the_bias():
    layer, edges = RGATConv(4, 2, 3), torch.zeros(2, 0, dtype=torch.int64)
    torch.nn.init.constant_(layer.bias, 3)
    assert layer(torch.randn(5, 4), edges, edges[0]).tolist() == [[3, 3]] * 5


def test_bad_arguments():
    with pytest.raises(ValueError, match="dim=1, not 2"):
        RGATConv(4, 4, 3, dim=2)
    with pytest.raises(IndexError, match=r"edge_type: index 2 .* \[0, 2\)"):
        RGATConv(4, 4, 2)(torch.randn(8, 4), *create_inputs("cpu", 8, 40, 3))
