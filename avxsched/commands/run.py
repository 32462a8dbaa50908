"""`avxsched run`: start a program with the runtime preloaded."""

import click

from avxkit.console.boundary import ANY_PATH
from avxkit.console.terminal import tell, warn
from avxkit.console.units import describe_duration
from avxkit.host.cpus import CpuList
from avxkit.host.launch import become, cannot_run, find_program, inherited_environment
from avxsched.backends import choose_backend, max_paying_rate
from avxsched.runtime.preload import check_preloadable, lacks_marks, with_asan_options
from avxsched.runtime.settings import Settings, pair_ns
from avxsched.runtime.wrap import parse_names


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--backend",
    "wanted",
    type=click.Choice(["auto", "scx", "affinity"], case_sensitive=False),
    default="auto",
    help="auto, the default, uses the scheduler whenever it is loaded, and affinity otherwise.",
)
@click.option(
    "--avx-cpus",
    type=CpuList(),
    help="Where affinity puts marked code.  [default: the last sixth of the cores]",
)
@click.option(
    "--adaptive/--no-adaptive",
    default=True,
    help="Stop migrating a thread while its marks cost too much, and say so. This is the default; "
    "--no-adaptive forces every move.",
)
@click.option(
    "--wrap",
    multiple=True,
    metavar="NAME,...",
    help="Mark every call of these library functions. The program needs no change.",
)
@click.argument("workload", nargs=-1, type=ANY_PATH, required=True, metavar="-- COMMAND...")
def command(
    wanted: str,
    avx_cpus: frozenset[int] | None,
    adaptive: bool,
    wrap: tuple[str, ...],
    workload: tuple[str, ...],
) -> None:
    """Run a program with its marked code on the AVX cores, and the rest on the others.

    \b
    Examples:
      avxsched run --avx-cpus 10-11 -- ./annotated-server
      avxsched run --wrap SSL_read,SSL_write -- nginx

    Exits with the program's status; with 125 if avxsched itself fails, 126 if the program cannot
    be run, and 127 if it is not found.
    """
    names = parse_names(wrap)
    program = find_program(workload[0])
    check_preloadable(program)
    backend = choose_backend(wanted, avx_cpus)
    settings = Settings(wanted, avx_cpus or backend.avx_cpus)
    cost_ns = pair_ns(settings)
    settings = settings._replace(wrap=names, max_rate=max_paying_rate(cost_ns) if adaptive else 0)

    tell(f"avxsched: {backend}; a pair of marks costs {describe_duration(cost_ns)}")
    if adaptive:
        tell(f"avxsched: a thread stops migrating above {settings.max_rate} pairs a second")
    if not names and lacks_marks(program):
        warn(
            f"{program} has no marks, so only marks in its libraries or children will act; "
            "add some with `annotate`, or use --wrap"
        )
    environment = settings.environment(with_asan_options(program, inherited_environment()))
    try:
        become(program, workload, environment)
    except OSError as error:
        raise cannot_run(program, error.errno) from None
