"""Builds and records the programs of fixtures/sites, each in a source tree of its own."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import avxprof
from annotate.plan import Selection, plan_source
from fixtures.toolchain import FIXTURES, build
from tests.annotate.in_process import annotate_here
from tests.commands import run

SOURCES = FIXTURES / "sites"


def build_library(folder):
    """libwide.so, stripped like a distribution's."""
    flags = ("-O2", "-mavx2", "-shared", "-fPIC", "-s")
    return build(folder / "libwide.so", SOURCES / "wide.c", *flags)


@dataclass(frozen=True)
class Program:
    tree: Path
    source: Path
    binary: Path
    library: Path

    @classmethod
    def create(cls, folder, name, library):
        tree = folder / "tree"
        (tree / "src").mkdir(parents=True)
        source = Path(shutil.copy(SOURCES / "src" / name, tree / "src"))
        return cls(tree, source, folder / "program", library)

    @property
    def profile(self):
        return self.binary.with_name("avxprof.profile")

    def build(self, *flags, compiler="gcc"):
        linking = (self.library, f"-Wl,-rpath,{self.library.parent}", "-Wl,--build-id")
        flags = ("-O2", "-mavx2", f"-I{SOURCES}", *flags)
        build(self.binary, self.source, *linking, *flags, compiler=compiler)
        return self

    def record(self, *options):
        run("avxprof", "record", "-o", self.profile, *options, "--", self.binary)
        return self

    def with_tree_copied(self, tree):
        shutil.copytree(self.tree, tree)
        return replace(self, tree=tree, source=tree / self.source.relative_to(self.tree))

    def plan(self, **selection):
        return plan_source(self.tree, Selection(profile=avxprof.load(self.profile), **selection))

    def annotate(self, *arguments):
        return annotate_here(self.tree, "-i", self.profile, *arguments)

    def hot_lines(self):
        lines = enumerate(self.source.read_text().splitlines(), start=1)
        return [number for number, line in lines if "/* HOT" in line or "// HOT" in line]


def wrapped_lines(plan):
    return [call.line for call in plan.patch.wrapped]


def site_of(plan, callee, caller=None):
    sites = plan.sites.sites
    (site,) = (s for s in sites if s.callee == callee and caller in (None, s.caller))
    return site
