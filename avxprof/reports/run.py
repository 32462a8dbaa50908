"""What `avxprof run` prints: a summary for people, JSON, and SARIF."""

import json
import os
import re
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from avxkit.binary.native import outline
from avxkit.console.sarif import Result, render_run
from avxkit.console.units import counted, examples
from avxkit.host.sysroot import SYSTEM_FOLDERS
from avxprof.running.outcome import Object, Outcome, Use

SCHEMA = 1
_CALLERS_SHOWN, _NAMES_SHOWN, _FILES_SHOWN = 5, 6, 12
_CRASH = "illegal-instruction"
_REMEDIES = {
    "probe": "add a CPU check, if it was a test harness that caught this SIGILL",
    _CRASH: "run this code only after a CPU check, or compile it for an older CPU",
    "lzcnt": "check the CPU for abm, or compile this code without -mlzcnt",
    "unchecked": "test this part on the CPU itself, or in an emulator",
}


def as_text(outcomes: Sequence[Outcome]) -> str:
    lines = [line for outcome in outcomes for line in _summary(outcome)]
    if len(outcomes) > 1 or not outcomes[0].crashes:
        lines += _coverage(outcomes)
    return "\n".join(lines)


def _summary(outcome: Outcome) -> Iterator[str]:
    start = f"avxprof run: as {outcome.cpu.name},"
    if outcome.crashes:
        count = counted(len(_by_function(outcome.crashes)), "function")
        yield f"{start} the command would crash: {count} ran what that CPU lacks."
    else:
        subject = "nothing that was checked" if outcome.unchecked else "nothing"
        programs = counted(outcome.processes, "program")
        kinds = ((outcome.allowed, "allowed use"), (outcome.probes, "probe"))
        others = " and ".join(counted(len(uses), kind) for uses, kind in kinds if uses)
        allowed = f", except for {others}" if others else ""
        yield f"{start} {subject} ran an instruction which that CPU lacks{allowed} ({programs})."
    if outcome.status:
        name = next((f" ({s.name})" for s in signal.Signals if s + 128 == outcome.status), "")
        yield f"  The command exited with status {outcome.status}{name}."
    for path in dict.fromkeys(use.object for use in outcome.crashes):
        yield from _crashes_in([use for use in outcome.crashes if use.object == path])
    if outcome.lzcnt:
        names = _names(outcome.lzcnt)
        yield f"  lzcnt ran in {names}. That CPU runs it as bsr: no crash, but another result."
    if outcome.probes:
        names = _names(outcome.probes)
        yield f"  {names} got SIGILL, as on that CPU, and the program's handler recovered."
        if outcome.status:
            yield "  If that handler belongs to a test harness, this is a crash, and no probe."
    for what, cause in outcome.unchecked:
        yield f"  Unchecked: {what}, because {cause}."


def _by_function(uses: Iterable[Use]) -> list[list[Use]]:
    groups = defaultdict(list)
    for use in uses:
        groups[use.object, use.function].append(use)
    return list(groups.values())


def _crashes_in(uses: Sequence[Use]) -> Iterator[str]:
    first, functions = uses[0], _by_function(uses)
    if first.compiled_for and len(functions) > 1:
        features = ", ".join(dict.fromkeys(use.feature for use in uses))
        yield (
            f"  {first.object} was compiled for {first.compiled_for}: {len(functions):,} functions "
            f"ran {features}, the first {first.name} at {_place(first)}."
        )
        return
    yield f"  {first.object}"
    for group in functions:
        use, features = group[0], ", ".join(use.feature for use in group)
        yield f"    {use.name} ran {features} at {_place(use)}"
        if callers := use.stack[1:]:
            more = " < ..." * (len(callers) > _CALLERS_SHOWN)
            yield f"      called by {' < '.join(map(outline, callers[:_CALLERS_SHOWN]))}{more}"


def _place(use: Use) -> str:
    return f"{use.address}, {_source(use)}" if use.source else use.address


def _source(use: Use) -> str | None:
    return use.source and f"{use.source.path}:{use.source.line}"


def _names(uses: Iterable[Use]) -> str:
    return examples((f"{use.name} in {os.path.basename(use.object)}" for use in uses), _NAMES_SHOWN)


def _coverage(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """A run says nothing of the code that it did not reach, so say how much that is."""
    files: dict[Object, dict[str, str]] = {
        scanned: {}
        for outcome in outcomes
        for scanned in outcome.objects
        if scanned.newer_functions and not re.match(SYSTEM_FOLDERS, scanned.path)
    }
    for outcome in outcomes:
        for function in outcome.reached:
            files.get(function.object, {})[function.function] = function.name
    if not files:
        return
    if not any(outcome.cpu.name == "host" for outcome in outcomes):
        reached, total = sum(map(len, files.values())), sum(f.newer_functions for f in files)
        yield (
            f"  It reached {reached:,} of the {counted(total, 'function')} with newer instructions "
            "outside the system's files. Add --cpu host to see which of them the command can reach."
        )
        return
    yield "Functions with instructions past baseline x86-64, outside the system's files:"
    ranked = sorted(files, key=lambda scanned: -scanned.newer_functions)
    for scanned in ranked[:_FILES_SHOWN]:
        names = files[scanned]
        never = scanned.newer_functions - len(names)
        yield f"  {scanned.path}: {len(names):,} reached, {never:,} never"
        if names:
            yield f"    {examples(map(outline, names.values()), _NAMES_SHOWN)}"
    if rest := ranked[_FILES_SHOWN:]:
        yield f"  and {counted(len(rest), 'more file')}, which -o FILE lists."


def as_json(command: Sequence[str], outcomes: Sequence[Outcome]) -> str:
    runs = [
        {
            "cpu": outcome.cpu.name,
            "lacks": outcome.cpu.lacks,
            "unavailable": outcome.unavailable,
            "status": outcome.status,
            "seconds": outcome.seconds,
            "crashes": _rows(outcome.crashes),
            "allowed": _rows(outcome.allowed),
            "lzcnt": _rows(outcome.lzcnt),
            "probes": _rows(outcome.probes),
            "reached": [f._asdict() | {"object": f.object.path} for f in outcome.reached],
            "unchecked": [{"what": what, "cause": cause} for what, cause in outcome.unchecked],
            "objects": [scanned._asdict() for scanned in outcome.objects],
        }
        for outcome in outcomes
    ]
    return json.dumps({"schema": SCHEMA, "command": command, "runs": runs}, indent=2)


def _rows(uses: Iterable[Use]) -> list[dict[str, object]]:
    return [use._asdict() | {"source": _source(use)} for use in uses]


def as_sarif(outcomes: Sequence[Outcome]) -> str:
    results = []
    for outcome in outcomes:
        cpu, grouped = outcome.cpu.name, set()
        for use in outcome.crashes:
            if not (use.compiled_for and use.object in grouped):
                results.append(_result(cpu, use, _CRASH))
            grouped.add(use.object)
        results += (_result(cpu, use, "lzcnt") for use in outcome.lzcnt)
        results += (_result(cpu, use, "probe") for use in outcome.probes if outcome.status)
        program = outcome.objects[0].path if outcome.objects else "."
        for what, cause in outcome.unchecked:
            text = f"As {cpu}, {what} was not checked, because {cause}."
            results.append(Result("unchecked", False, text, (cpu, cause), program))
    return render_run("avxprof", _REMEDIES, sorted(results, key=lambda r: not r.is_error))


def _result(cpu: str, use: Use, rule: str) -> Result:
    file = os.path.basename(use.object)
    text = f"{use.name} in {file} ran {use.feature}, which {cpu} lacks."
    if use.compiled_for:
        text = f"The whole of {file} was compiled for {use.compiled_for}. {text}"
    who = use.fingerprint if use.fingerprint and use.name.startswith("sub_") else use.name
    path, line = use.source[:2] if use.source else (use.object, None)
    return Result(
        rule,
        rule == _CRASH,
        f"{text} Stack: {' < '.join(use.stack)}.",
        (cpu, file.partition(".so")[0], who, use.feature),
        path,
        line,
        address=None if use.source else int(use.address, 16),
        function=use.name,
    )
