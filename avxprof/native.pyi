"""The Rust half of avxprof, from native/prof-module."""

def draw_flame_graph(folded: str, colors: dict[str, tuple[int, int, int]], unit: str) -> str:
    """Draw folded stacks, which must have some weight, as inferno's interactive SVG.

    `colors` gives each frame label its red, green and blue. The root's label is empty.
    """

class ClockProbe:
    """Reads the frequency of the core it runs on. It calibrates itself when made. x86-64 only."""

    @staticmethod
    def loads() -> list[str]:
        """Those of scalar, light ymm, heavy ymm, light zmm and heavy zmm that this CPU has."""

    def follow(self, phases: list[tuple[str, int]]) -> tuple[list[float], list[float]]:
        """Run each load for so many microseconds, reading the frequency about once in each.

        Returns the readings' microseconds since the start, and their GHz.
        """
