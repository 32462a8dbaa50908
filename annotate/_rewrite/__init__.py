"""Finds calls in C and C++ source, and turns them into a patch that marks them."""

from annotate._rewrite.call import Call, Target
from annotate._rewrite.marks import plan_marks
from annotate._rewrite.patch import Patch
from annotate._rewrite.revert import plan_revert
from annotate._rewrite.transaction import exclusive
from annotate._rewrite.tree import SourceTree

__all__ = ["Call", "Patch", "SourceTree", "Target", "exclusive", "plan_marks", "plan_revert"]
