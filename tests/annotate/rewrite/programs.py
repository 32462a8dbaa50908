"""Seeded random programs that call the functions of fixtures/rewrite/trace.h in every shape.

In a shape, $E is an expression, $W a marked call, $S a statement, $B an unbraced body and $N a
number. A number is new each time, which also makes names unique; $n repeats the shape's own.
"""

import itertools
import random
import re

from fixtures.toolchain import FIXTURES

EXPRESSIONS = [
    "$W",
    "$W",
    "plain($E)",
    "plain2($E, $E)",
    "($E + $E)",
    "(plain($N) && plain($E))",
    "($W && $W)",
    "($W || $W)",
    "($W ? $E : $E)",
    "((void)$W, $E)",
    "wide_char($N)",
    "(int)(wide_double($N) * 2)",
    "wide_pair($N).a",
    "plain_pair(wide_pair($N))",
    "(int)sizeof(wide_char($N))",
    "(wide)($N)",
]
CPP_EXPRESSIONS = [
    "wide_template<int, long>($N)",
    "object.wide_method($N)",
    "(&object)->wide_method($N)",
    "[&] { return $E; }()",
    "wide_run([] { return wide($N); })",
    "plain(&wide_reference($N) == &cell)",
    "::wide($N)",
]
CALLS = ["wide($N)", "wide($N)", "wide(wide($N))", "wide(\n    $N /* wide(0) */\n)"]
BODIES = ["$W;", "x = $W;", "x += $E;", "wide_void($N);", "(void) $W;", "plain($E);"]
STATEMENTS = [
    *BODIES,
    "x = $W; // wide(1);",
    "$W; plain($N);",
    "int v$n = $E, w$n = $W;\nx += v$n + w$n;",
    "if ($W == 3)\n    return $E;",
    "if ($W)\n    $B\nelse if ($W)\n    $B\nelse\n    $B",
    "if ($W > 1) {\n$S\n$S\n} else {\n$S\n}",
    "for (int i$n = $W; i$n < 4 + $W; i$n += 2 + $W) {\n$S\nif ($W)\n    continue;\n$S\n}",
    "int k$n = 0;\nwhile (k$n++ < 2 && $W)\n    $B",
    "do\n    $B\nwhile ($W > 9);",
    "switch ($W) {\ncase 0:\n$B\nbreak;\ncase 1: $B /* fall through */\n"
    "case 2:\n$B /* fall through */\ndefault:\n$B\n}",
    "if ($W == 1)\n    goto l$n;\n$B\nl$n:\n$B",
    "#if SETTING\n{\n$S\n}\n#elif 1\n{\n$S\n}\n#else\n$B\n#endif",
    "#if SETTING\nif ($W) {\n#else\nif (!$W) {\n#endif\n$S\n}",
    "#if SETTING\nif (plain($N) > 3)\n#endif\n$B",
    'x += (int)sizeof("wide(2)");',
    "EACH(i$n)\n    $B",
    "x += __extension__ ({\n$B\n$W;\n});",
]
CPP_STATEMENTS = [
    "wide_reference($N) = 1 + ($E);\nx += cell;",
    "const Noisy &r$n = wide_object($N);\nplain(r$n.value);",
    "Pinned p$n = wide_pinned($N);\nx += p$n.value;",
    "x += plain(wide_same(Noisy($N)).value);",
    "try {\nplain(wide_throw($N));\n} catch (int thrown) {\nplain(thrown);\n}",
    "auto later$n = [&] {\n$B\n};\nplain($N);\nlater$n();",
    "if (int c$n = $W; c$n > 1)\n    $B",
]


def program(seed, *, cpp, functions=12):
    chance = random.Random(seed)
    numbers = itertools.count(1)
    shapes = {
        "E": EXPRESSIONS + CPP_EXPRESSIONS * cpp,
        "S": STATEMENTS + CPP_STATEMENTS * cpp,
        "W": CALLS,
        "B": BODIES,
    }

    def expand(shape, depth):
        own = str(next(numbers))

        def fill(hole):
            if hole[1] in "nN":
                return own if hole[1] == "n" else str(next(numbers))
            kind = {"E": "W", "S": "B"}.get(hole[1], hole[1]) if depth > 2 else hole[1]
            return expand(chance.choice(shapes[kind]), depth + 1)

        return re.sub(r"\$(\w)", fill, shape)

    # Every statement shape appears at least once, in a random place.
    statements = shapes["S"] + ["$S"] * (6 * functions - len(shapes["S"]))
    chance.shuffle(statements)
    text = '#include "trace.h"\n#define EACH(i) for (int i = 0; i < 2; i++)\n'
    for index in range(functions):
        body = "\n".join(expand(f"{{\n{shape}\n}}", 0) for shape in statements[index::functions])
        local = "Noisy object(1);\n" * cpp
        text += f"\nint f{index}(void)\n{{\nint x = 0;\n{local}{body}\nreturn x;\n}}\n"
    calls = "".join(f'note("result", f{index}());\n' for index in range(functions))
    text += (FIXTURES / "rewrite" / ("awkward.cpp" if cpp else "awkward.c")).read_text()
    return f'{text}\nint main(void)\n{{\n{calls}note("result", awkward());\nreturn 0;\n}}\n'
