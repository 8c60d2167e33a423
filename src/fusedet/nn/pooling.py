"""Spatial pyramid pooling."""

from torch import Tensor, nn

from fusedet import ops
from fusedet.ops.spp import check_settings


class SpatialPyramidPool(nn.Module):
    """Spatial pyramid pooling (`ops.spp`) of a feature map of any size to `bins` values a channel.

    Args:
        pyramid_height: The number of levels, from 1 to 12.
        pooling_type: "max" or "avg".
    """

    def __init__(self, pyramid_height: int = 3, pooling_type: str = "max") -> None:
        super().__init__()
        check_settings(pyramid_height, pooling_type)
        self.pyramid_height = pyramid_height
        self.pooling_type = pooling_type

    @property
    def bins(self) -> int:
        return (4**self.pyramid_height - 1) // 3

    def forward(self, x: Tensor) -> Tensor:
        return ops.spp(x, self.pyramid_height, self.pooling_type)

    def extra_repr(self) -> str:
        return f"pyramid_height={self.pyramid_height}, pooling_type={self.pooling_type}"
