"""Rewriting any `nn.Module` onto the fused operators, through torch.fx."""

from fusedet.passes.fusing import fuse, report
from fusedet.passes.rewrite import Note, Report

__all__ = ["Note", "Report", "fuse", "report"]
