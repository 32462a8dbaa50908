"""`avxsched start`: load the sched_ext scheduler."""

import click

from avxkit.console.terminal import tell
from avxkit.host.cpus import CpuList, format_cpus, online_cpus
from avxkit.host.frequencies import PAPER_FREQUENCIES, Frequencies, parse_ghz
from avxsched.backends import choose_avx_cpus
from avxsched.scheduler.loader import MOVE_DELAY_US, PLACEMENTS, become_loader, usable_loader


@click.command("start")
@click.option(
    "--avx-cpus",
    type=CpuList(),
    help="The CPUs for marked code; their SMT siblings are added.  "
    "[default: the last sixth of the cores; none with --fair or --placement]",
)
@click.option(
    "--fair",
    is_flag=True,
    help="Charge a thread less while another's AVX code slows its core. Needs --ghz.",
)
@click.option(
    "--ghz",
    type=parse_ghz,
    metavar="L0,L1,L2",
    help="The frequency under each license, as `avxprof clock` prints it.",
)
@click.option(
    "--placement",
    type=click.Choice(PLACEMENTS, case_sensitive=False),
    default="default",
    help="local keeps a new or waking thread on its waker's CPU; move does so briefly, "
    "and only to avoid a slower one.",
)
@click.option(
    "--ignore-cpu-max",
    is_flag=True,
    help="Go on although cgroups' CPU limits lapse, as they do before Linux 6.17.",
)
def command(
    avx_cpus: frozenset[int] | None,
    fair: bool,
    ghz: Frequencies | None,
    placement: str,
    ignore_cpu_max: bool,
) -> None:
    """Schedule the whole machine so that marked code stays on the AVX cores.

    \b
    Examples:
      sudo avxsched start --avx-cpus 10-11
      sudo avxsched start --fair --ghz 2.8,2.4,1.9
      sudo avxsched start --avx-cpus 10-11 --placement move

    Needs root and Linux 6.12 or later with sched_ext. Runs until it is ended; the kernel's default
    scheduler then takes over again.
    """
    if fair != (ghz is not None):
        raise click.UsageError(
            f"--fair and --ghz go together, as in --fair --ghz {PAPER_FREQUENCIES}; "
            "`avxprof clock` measures the frequencies."
        )
    cpus = online_cpus()
    chosen = choose_avx_cpus(avx_cpus, cpus) if avx_cpus else frozenset()
    loader = usable_loader()
    if not chosen and not fair and placement == "default":
        chosen = choose_avx_cpus(None, cpus)
    if chosen:
        tell(f"AVX CPUs: {format_cpus(chosen)}. Scalar CPUs: {format_cpus(cpus - chosen)}.")
    else:
        tell("No AVX CPUs: marked code runs anywhere. Name some with --avx-cpus.")
    if ghz:
        tell(
            f"Fair: time on a core slowed by another's marked code is charged at "
            f"{ghz.l2 / ghz.l0:.0%} ({ghz.l2:g} of {ghz.l0:g} GHz). The frequencies are "
            "supplied and the 2 ms recovery is assumed; neither is measured."
        )
    if placement != "default":
        limit = f", for up to {MOVE_DELAY_US} us, if it would go to a slower one"
        limit = limit if placement == "move" else ""
        tell(f"Placement: a new or waking thread stays on its waker's CPU{limit}.")
    become_loader(loader, chosen, ghz, placement, ignore_cpu_max)
