"""Registers ops with torch, and selects the back end for their tensors."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from kgfast.ops.backends import cpu
from kgfast.ops.backends.base import Backend
from kgfast.ops.backends.cpu import get_cpu_backend, select_isa_level
from kgfast.ops.backends.cuda import get_cuda_backend

_library = torch.library.Library("kgfast", "DEF")


def get_backend(tensor: Tensor) -> Backend:
    """Returns the back end for the device of `tensor`."""
    return (
        get_cuda_backend(tensor.get_device())
        if tensor.is_cuda
        else get_cpu_backend(select_isa_level())
    )


def get_host_backend() -> cpu.CpuBackend:
    """Returns the CPU back end, for the kernels that have no CUDA version."""
    return cpu.get_cpu_backend(select_isa_level())  # via the module, which no simulator replaces


def _define_schema(schema: str) -> str:
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return schema.partition("(")[0]


def _group_arguments(function: Callable[..., Any], groups: Sequence[Any]) -> Callable[..., Any]:
    def call_with_groups(*arguments: Any) -> Any:
        remaining = iter(arguments)
        return function(
            *[group(*islice(remaining, len(group._fields))) for group in groups], *remaining
        )

    return call_with_groups if groups else function


def define_op(
    schema: str, body: Callable[..., Any], fake: Callable[..., Any], groups: Sequence[type] = ()
) -> None:
    """Registers `torch.ops.kgfast.<name>` for the CPU and CUDA, without an autograd formula.

    Args:
        schema: the op's name and signature, as `torch.library.define` takes it.
        body: validates the arguments and launches kernels. Autograd and autocast are disabled.
        fake: returns outputs of the right shapes and dtypes, for `torch.compile`.
        groups: named tuple classes whose fields are the schema's leading arguments. `body` and
            `fake` receive one tuple for each, followed by the remaining arguments.
    """
    name, body = _define_schema(schema), _group_arguments(body, groups)

    def run_body(*arguments: Any) -> Any:
        # The body selects the precision, so autocast must not change its products.
        with torch.set_grad_enabled(False), torch._C._DisableAutocast():
            return body(*arguments)

    _library.impl(name, run_body, "CPU")
    _library.impl(name, run_body, "CUDA")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"kgfast::{name}", _group_arguments(fake, groups), lib=_library)


def define_differentiable(schema: str, body: Callable[..., Tensor]) -> None:
    """Registers a composite op, whose `body` sees which inputs require gradients."""
    _library.impl(_define_schema(schema), body, "CompositeImplicitAutograd")


def allocate_scalar(like: Tensor, *_: object) -> Tensor:
    """The fake kernel of an op that returns a float32 loss."""
    return like.new_empty((), dtype=torch.float32)


def allocate_layout(
    like: Tensor, layout: Sequence[tuple[Sequence[int], torch.dtype]]
) -> tuple[Tensor, ...]:
    """The fake kernel of an op that returns one tensor for each (shape, dtype) in `layout`."""
    return tuple(like.new_empty(shape, dtype=dtype) for shape, dtype in layout)


def split_seed(seed: int | Tensor | None) -> tuple[int, Tensor | None]:
    """Returns an op's `seed` and `seed_tensor` arguments, whose sum is its seed.

    None draws from torch's CPU generator. The draw stays a tensor, so that `torch.compile` repeats
    it on every call.
    """
    seed = torch.randint(2**62, (1,), device="cpu") if seed is None else seed
    return (0, seed) if isinstance(seed, Tensor) else (seed, None)


def join_seed(seed: int, seed_tensor: Tensor | None) -> int:
    """The inverse of `split_seed`, for an op's body."""
    return seed if seed_tensor is None else seed + int(seed_tensor)
