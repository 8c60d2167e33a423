"""A decorator that refuses second derivatives, which the kernels do not compute."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Backward = TypeVar("Backward", bound=Callable[..., Any])


def first_order_only(backward: Backward) -> Backward:
    """Make an `autograd.Function`'s backward raise under `create_graph=True`.

    torch's `once_differentiable` raises only if the upstream gradient itself requires a gradient,
    so it would silently treat a gradient penalty as a constant.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *upstream: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True needs a second derivative, which fusedet's fused operators and "
                'captured steps lack. Run the forward pass under fusedet.ops.backend("reference"), '
                "or train with ops=reference cuda_graph=false."
            )
        return backward(ctx, *upstream)

    return cast(Backward, checked)
