"""Writes man pages and shell completion, both generated from the command lines.

Usage: python -m scripts.manuals SHARE_FOLDER
"""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from click.shell_completion import get_completion_class

import annotate.cli
import avxprof.cli
import avxscan.cli
import avxsched.cli
from avxkit import VERSION

PROGRAMS: dict[str, click.Command] = {
    "avxscan": avxscan.cli.command,
    "avxprof": avxprof.cli.command,
    "annotate": annotate.cli.command,
    "avxannotate": annotate.cli.command,
    "avxsched": avxsched.cli.command,
}
COMPLETION_PATHS = {
    "bash": "bash-completion/completions/{}",
    "zsh": "zsh/site-functions/_{}",
    "fish": "fish/vendor_completions.d/{}.fish",
}


def all_commands() -> Iterator[click.Context]:
    """Each program, and then its subcommands."""
    for name, program in PROGRAMS.items():
        top = click.Context(program, info_name=name, **program.context_settings)
        yield top
        yield from _subcommands(top)


def _subcommands(top: click.Context) -> Iterator[click.Context]:
    if isinstance(top.command, click.Group):
        for name in top.command.list_commands(top):
            if command := top.command.get_command(top, name):
                yield click.Context(command, top, name)


def man_page(context: click.Context) -> str:
    command = context.command
    summary, *paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    examples = [text.split("\n", 2)[2] for text in paragraphs if text.startswith("\b\nExamples:")]
    described = [text for text in paragraphs if not text.startswith("\b")]
    options = (parameter.get_help_record(context) for parameter in command.get_params(context))
    sections = {
        "NAME": [f"{_roff(_page_name(context))} \\- {_roff(summary)}"],
        "SYNOPSIS": [
            f".B {context.command_path}",
            _roff(" ".join(command.collect_usage_pieces(context))),
        ],
        "EXAMPLES": [f".nf\n{_roff(inspect.cleandoc(chr(10) + text))}\n.fi" for text in examples],
        "DESCRIPTION": ["\n.PP\n".join(map(_roff, [summary, *described]))],
        "OPTIONS": [_item(*record) for record in options if record],
        "COMMANDS": [
            _item(f"{_page_name(each)}(1)", each.command.get_short_help_str(200))
            for each in _subcommands(context)
        ],
        "SEE ALSO": [", ".join(f"{name}(1)" for name in PROGRAMS if name != context.command_path)],
    }
    title = f'.TH {_page_name(context).upper()} 1 "" "avxkit {VERSION}" "avxkit manual"'
    body = (line for name, lines in sections.items() if lines for line in (f".SH {name}", *lines))
    return "\n".join([title, ".nh", ".ad l", *body, ""])


def _page_name(context: click.Context) -> str:
    return context.command_path.replace(" ", "-")


def _item(term: str, meaning: str) -> str:
    return f".TP\n\\fB{_roff(term)}\\fR\n{_roff(meaning)}"


def _roff(text: str) -> str:
    """So that it can be copied into a shell, and no line is taken for a request."""
    escapes = str.maketrans({"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", "~": r"\(ti"})
    return "\n".join(rf"\&{line}" for line in text.translate(escapes).splitlines())


def main(share: Path) -> None:
    files = {f"man/man1/{_page_name(each)}.1": man_page(each) for each in all_commands()}
    for shell, path in COMPLETION_PATHS.items():
        completion = get_completion_class(shell)
        assert completion
        for name, program in PROGRAMS.items():
            script = completion(program, {}, name, f"_{name.upper()}_COMPLETE").source()
            files[path.format(name)] = script
    for path, text in files.items():
        (share / path).parent.mkdir(parents=True, exist_ok=True)
        (share / path).write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
