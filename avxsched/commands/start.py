"""`avxsched start`: load the sched_ext scheduler."""

import click

from avxkit.console.terminal import tell
from avxkit.host.cpus import CpuList, format_cpus, online_cpus
from avxkit.host.frequencies import PAPER_FREQUENCIES, Frequencies, parse_ghz
from avxsched.backends import choose_avx_cpus
from avxsched.scheduler.loader import MOVE_DELAY_US, Policy, become_loader, usable_loader

_PLACEMENTS = {
    "default": None,
    "local": "a new or waking thread stays on its waker's CPU",
    "move": "a new or waking thread that would go to a slower CPU stays on its waker's, "
    f"for up to {MOVE_DELAY_US} us",
}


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
    type=click.Choice(list(_PLACEMENTS), case_sensitive=False),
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
    if avx_cpus:
        avx_cpus = choose_avx_cpus(avx_cpus, cpus)
    loader = usable_loader()
    if not avx_cpus and not fair and placement == "default":
        avx_cpus = choose_avx_cpus(None, cpus)
    policy = Policy(cpus, avx_cpus or frozenset(), ghz, placement, ignore_cpu_max)
    _announce(policy)
    become_loader(loader, policy)


def _announce(policy: Policy) -> None:
    if policy.avx_cpus:
        scalar_cpus = format_cpus(policy.cpus - policy.avx_cpus)
        tell(f"AVX CPUs: {format_cpus(policy.avx_cpus)}. Scalar CPUs: {scalar_cpus}.")
    else:
        tell("No AVX CPUs: marked code runs anywhere. Name some with --avx-cpus.")
    if ghz := policy.fair_ghz:
        tell(
            f"Fair: time on a core slowed by another's marked code is charged at "
            f"{1 - policy.license_loss:.0%} ({ghz.l2:g} of {ghz.l0:g} GHz). The frequencies are "
            "supplied and the 2 ms recovery is assumed; neither is measured."
        )
    if effect := _PLACEMENTS[policy.placement]:
        tell(f"Placement: {effect}.")
