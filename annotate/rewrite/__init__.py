"""Finds calls in C and C++ source, and turns them into a patch that marks them."""

from annotate.rewrite.finder import Call, Target
from annotate.rewrite.marks import plan_marks, plan_revert
from annotate.rewrite.patch import Patch
from annotate.rewrite.transaction import exclusive
from annotate.rewrite.tree import SourceTree

__all__ = ["Call", "Patch", "SourceTree", "Target", "exclusive", "plan_marks", "plan_revert"]
