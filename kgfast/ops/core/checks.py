"""Argument validation. Kernels do not check shapes, so every op's body starts with these.

In each function, `name` is the argument's name for error messages, `like` is a tensor on the
expected device, and None in `shape` allows any size.
"""

import torch
from torch import Tensor

from kgfast.ops.backends.base import BAD_INDEX, create_fault_error

MAX_NODE_COUNT = 2**31 - 1

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def require(condition: bool, message: str) -> None:
    """Raises ValueError with `message` unless `condition` holds."""
    if not condition:
        raise ValueError(message)


def check_shape(name: str, tensor: Tensor, like: Tensor, shape: tuple[int | None, ...]) -> None:
    """Raises ValueError unless `tensor` has this shape and the device of `like`."""
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, and other arguments on {like.device}")
    actual_shape = tensor.shape
    if actual_shape == shape:
        return
    matches = len(actual_shape) == len(shape)
    for expected, size in zip(shape, actual_shape):  # noqa: B905 (`strict` doubles the loop's time)
        matches = matches and (expected is None or expected == size)
    if not matches:
        sizes = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{sizes}], not {list(tensor.shape)}")


def to_float32(name: str, tensor: Tensor, like: Tensor, *shape: int | None) -> Tensor:
    """Checks a floating-point tensor, and returns it as float32 with contiguous rows."""
    if tensor.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")
    check_shape(name, tensor, like, shape)
    tensor = tensor if tensor.stride()[-1] == 1 else tensor.contiguous()
    return tensor if tensor.dtype is torch.float32 else tensor.float()


def to_weights(name: str, tensor: Tensor, like: Tensor, *shape: int | None) -> Tensor:
    """Like `to_float32`, for values that must be finite and not negative."""
    tensor = to_float32(name, tensor, like, *shape)
    is_valid = bool((tensor.isfinite() & (tensor >= 0)).all())
    require(is_valid, f"{name} must be finite and not negative")
    return tensor


def _check_integer_dtype(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")


def to_int64(name: str, tensor: Tensor, like: Tensor, *shape: int | None) -> Tensor:
    """Checks an integer tensor, and returns it as contiguous int64."""
    _check_integer_dtype(name, tensor)
    check_shape(name, tensor, like, shape)
    return tensor.long().contiguous()


def check_range(name: str, ids: Tensor, limit: int, minimum: int = 0) -> Tensor:
    """Returns `ids` if all lie in [minimum, limit). For ids that torch, not a kernel, will use."""
    _check_integer_dtype(name, ids)
    for value in map(int, ids.aminmax() if ids.numel() else ()):
        if not minimum <= value < limit:
            raise IndexError(f"{name}: {create_fault_error(BAD_INDEX, value, limit)}")
    return ids


def to_node_ids(name: str, tensor: Tensor, like: Tensor, limit: int, *shape: int | None) -> Tensor:
    """Returns contiguous int32 ids. Wider ids are checked first, or 2^32 + 1 would become 1."""
    check_shape(name, tensor, like, shape)
    if tensor.dtype != torch.int32:
        tensor = check_range(name, tensor, limit, minimum=-1).int()
    return tensor.contiguous()


def to_mask(name: str, tensor: Tensor, like: Tensor, *shape: int | None) -> Tensor:
    """Checks a bool tensor, and returns it contiguous."""
    check_shape(name, tensor, like, shape)
    require(tensor.dtype == torch.bool, f"{name} must be bool, not {tensor.dtype}")
    return tensor.contiguous()


def to_linear_operands(
    query: Tensor, candidates: Tensor, bias: Tensor | None, names: tuple[str, str]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checks the operands of `query @ candidates.T + bias`, and returns them as float32."""
    query = to_float32(names[0], query, query, None, None)
    candidates = to_float32(names[1], candidates, query, None, query.shape[1])
    require(candidates.numel() > 0, f"{names[1]} must have at least one row and one column")
    return (
        query,
        candidates,
        None if bias is None else to_float32("bias", bias, query, candidates.shape[0]),
    )


def allows_low_precision(*tensors: Tensor) -> bool:
    """Returns whether the caller requested 16-bit products, by autocast or by the dtypes."""
    autocast = torch.is_autocast_enabled("cuda" if tensors[0].is_cuda else "cpu")
    return autocast or all(tensor.dtype == torch.bfloat16 for tensor in tensors)


def check_writable(name: str, tensor: Tensor, like: Tensor, *shape: int | None) -> Tensor:
    """Returns `tensor` if a kernel can modify it in place. `shape` defaults to that of `like`."""
    check_shape(name, tensor, like, shape or like.shape)
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise TypeError(f"{name} must be float32 and contiguous")
    return tensor
