"""Every op, with one tensor argument modified: it must give the expected values or error."""

import re
from itertools import product

import pytest
import torch
from torch.utils import _pytree as pytree

from kgfast import ops
from kgfast.ops.core import registry
from tests.ops.test_registration import create_sample_arguments

OP_NAMES = list(create_sample_arguments("cpu"))

TRUNCATIONS = {
    "no rows": lambda tensor: tensor[:0],
    "no columns": lambda tensor: tensor[..., :0],
    "one row fewer": lambda tensor: tensor[1:],
}
# The truncations that leave a valid call. All the others must raise.
VALID_TRUNCATIONS = {
    "path_walk": {"paths": TRUNCATIONS},
    "add_path_scores_": {"paths": ["no columns"]},
    "path_examples": {"paths": ["no columns"]},
    "sum_neighbours": {"x": ["no columns"]},
    "basis_rows": {"bases": ["no columns"]},
    "random_walk": {"starts": TRUNCATIONS},
    "skipgram": {"sentences": TRUNCATIONS},
    "rwr": {"seeds": TRUNCATIONS},
    # With these samples, no id needs the last row of the tables below.
    "description_pool": {"offsets": ["one row fewer"], "word_vectors": ["one row fewer"]},
    "pooled_words": {"offsets": ["one row fewer"], "word_vectors": ["one row fewer"]},
    "pooled_words_backward_": {"offsets": ["one row fewer"]},
    "margin_gradients": {"entities": ["one row fewer"], "relations": ["one row fewer"]},
    **{
        name: {"target": ["no columns"]}
        for name in (
            *("softmax_loss", "softmax_backward_", "n3_backward_"),
            *("ssme_loss", "ssme_gradients", "ssme_backward_"),
        )
    },
}
# The transposed matrices of a plan, which only the backward pass reads.
UNREAD_ARGUMENTS = ("plan[4]", "plan[5]", "plan[10]", "plan[11]")
# Every value of these is valid, or is trusted as precomputed.
UNCHECKED_ARGUMENTS = ("seed", "step", "noise", "tables", "words", "first_rows", "maxima")


class SampleCall:
    """An op with its sample arguments."""

    def __init__(self, name):
        torch.manual_seed(0)
        self.op = getattr(torch.ops.kgfast, name)
        entries, self._layout = pytree.tree_flatten_with_path(create_sample_arguments("cpu")[name])
        self._leaves = [leaf for _, leaf in entries]
        parameters = self.op.default._schema.arguments
        # By leaf index: the name in the schema, such as "plan[4]", and the tensor.
        self.tensors = {
            index: (parameters[path[0].idx].name + pytree.keystr(path[1:]), leaf)
            for index, (path, leaf) in enumerate(entries)
            if torch.is_tensor(leaf) and leaf.numel()
        }

    @torch.no_grad()
    def run(self, index=None, modify=lambda tensor: tensor, returns_modified=False):
        """Returns the op's results, and its tensor arguments after the call."""
        leaves = pytree.tree_map_only(torch.Tensor, torch.clone, self._leaves)
        if index is not None:
            leaves[index] = modify(leaves[index])
        results = self.op(*pytree.tree_unflatten(leaves, self._layout))
        arguments = [leaf for i, leaf in enumerate(leaves) if returns_modified or i != index]
        return [leaf for leaf in pytree.tree_leaves((results, arguments)) if torch.is_tensor(leaf)]

    def run_with_value(self, index, position, value):
        def set_value(tensor):
            tensor = tensor.contiguous()
            tensor.view(-1)[position] = value
            return tensor

        return self.run(index, set_value)


@pytest.fixture(params=OP_NAMES)
def name(request, threads):
    threads(1)  # skip-gram's threads race by design
    return request.param


def make_strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def make_misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def are_equal(actual, expected):
    return all(a.equal(e) for a, e in zip(actual, expected, strict=True))


def test_memory_layout_does_not_change_the_results(name):
    call = SampleCall(name)
    expected = call.run()
    for index, modify in product(call.tensors, (make_strided, make_misaligned)):
        try:
            actual = call.run(index, modify, returns_modified=True)
        except TypeError as error:  # an argument that is updated in place cannot be copied
            assert modify is make_strided and "contiguous" in str(error)
        else:
            torch.testing.assert_close(actual, expected)


def test_inconsistent_sizes_raise(name):
    call = SampleCall(name)
    for (index, (argument, _)), kind in product(call.tensors.items(), TRUNCATIONS):
        if kind in VALID_TRUNCATIONS.get(name, {}).get(argument, ()):
            continue
        if argument in UNREAD_ARGUMENTS:
            assert are_equal(call.run(index, TRUNCATIONS[kind]), call.run(index))
            continue
        with pytest.raises((ValueError, IndexError), match=r"must|needs?|range|is empty|were made"):
            call.run(index, TRUNCATIONS[kind])
            pytest.fail(f"{argument} with {kind} was accepted")


@pytest.mark.parametrize(
    "name", [name for name in VALID_TRUNCATIONS if "path" not in name], indirect=True
)
def test_empty_and_shorter_inputs_agree_with_the_cuda_simulator(name, monkeypatch):
    from tests.simulator import SimulatedCuda

    call = SampleCall(name)
    cases = [
        (index, TRUNCATIONS[kind])
        for index, (argument, _) in call.tensors.items()
        for kind in VALID_TRUNCATIONS[name].get(argument, ())
    ]
    actual = [call.run(*case) for case in cases]
    monkeypatch.setattr(registry, "get_cpu_backend", lambda level: SimulatedCuda())
    assert cases
    for results, case in zip(actual, cases, strict=True):
        torch.testing.assert_close(results, call.run(*case), rtol=1e-4, atol=1e-5)


def test_no_paths_reach_nothing_and_an_empty_path_stays_at_its_seed():
    graph = ops.path_graph(torch.tensor([[0, 0, 1]]), 2, 1)
    queries, paths = ops.PathQueries(torch.tensor([1, 0])), torch.zeros(1, 0, dtype=torch.int64)
    assert ops.path_walk(graph, queries, paths[:0]).offsets.tolist() == [0]
    walks = ops.path_walk(graph, queries, paths)
    assert (walks.entities.tolist(), walks.probabilities.tolist()) == ([1, 0], [1, 1])
    scores = ops.add_path_scores_(torch.zeros(2, 2), graph, queries, paths, torch.tensor([3.0]))
    assert scores.tolist() == [[0, 3], [3, 0]]
    answers = (None, torch.tensor([1, 1]))
    examples = ops.path_examples(graph, queries, paths, torch.ones(1), answers)
    assert examples.entities.tolist() == [1, 1, 0] and examples.offsets.tolist() == [0, 1, 1, 2]


def test_an_out_of_range_integer_raises_unless_it_is_unread(name):
    call = SampleCall(name)
    for index, (argument, tensor) in call.tensors.items():
        if tensor.is_floating_point() or tensor.dtype == torch.bool:
            continue
        expected, limit = call.run(index), torch.iinfo(tensor.dtype).max
        for position, value in product((0, tensor.numel() // 2, -1), (limit, -limit)):
            try:
                actual = call.run_with_value(index, position, value)
            except (IndexError, ValueError) as error:
                assert re.search("outside the range|must rise|noise must", str(error)), argument
            else:
                is_unchecked = argument.startswith(UNCHECKED_ARGUMENTS) and argument != "seeds"
                assert is_unchecked or are_equal(actual, expected), (argument, position, value)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_raises_or_propagates(name, value):
    call = SampleCall(name)
    for index, (argument, tensor) in call.tensors.items():
        if not tensor.is_floating_point():
            continue
        position, expected = tensor.numel() // 2, call.run(index)
        if name in ("filtered_rank", "top_k"):
            with pytest.raises(FloatingPointError, match="NaN, infinity"):
                call.run_with_value(index, position, value)
        elif name in ("walk_tables", "rwr_plan", "rwr"):
            with pytest.raises(ValueError, match="finite and not negative"):
                call.run_with_value(index, position, value)
        else:
            actual = call.run_with_value(index, position, value)
            # An infinity may saturate a softmax, sigmoid or ReLU, but NaN must not be masked.
            if value != value and not argument.startswith(UNCHECKED_ARGUMENTS):
                has_nan = any(result.isnan().any() for result in actual)
                assert has_nan or are_equal(actual, expected), argument
            elif name != "path_examples":  # whose row count depends on the weights
                assert [result.shape for result in actual] == [result.shape for result in expected]
