"""What is wrapped, what is left alone and what is refused."""

import pytest

from annotate.rewrite import SourceTree, Target, plan_marks
from tests.annotate.rewrite.trees import plan, write

INCLUDE = '#include "avxsched.h"\n'
DECLARATIONS = "int f(int);\nint g(int);\nint h(int);\nint say(int);\n"


def function(body, before=""):
    return f"{before}\nint caller(int x)\n{{\n{body}\n}}\n"


def marked(tmp_path, source, name="a.c"):
    write(tmp_path, {"declarations.h": DECLARATIONS})
    patch = plan(write(tmp_path, {name: source}))
    assert not patch.refused
    patch.apply()
    return (tmp_path / name).read_text()


@pytest.mark.parametrize(
    "statement",
    [
        "f(x);",
        "(void) f(x);",
        "p->n += f(g(x)); /* why */",
        "x = f(1,\n\t      2);",
        "f(f(x));",
        "f(&(struct s){1, 2});",
        "f(1\n#if A\n, 2\n#endif\n);",
    ],
)
def test_a_plain_statement_gets_a_line_before_and_after(tmp_path, statement):
    expected = function(f"\twith_avx();\n\t{statement}\n\twithout_avx();")
    assert marked(tmp_path, function(f"\t{statement}")).replace(INCLUDE, "") == expected


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("a.c", function("if (x)\n    «f(x)»;")),
        ("a.c", function("#pragma omp parallel for\nfor (x = 0; x < 9; x++) «f(x)»;")),
        ("a.c", function("#pragma omp atomic\nx += «f(x)»;")),
        ("a.c", function("x = «f(TRY(x))»;", "#define TRY(v) ({ if (!v) return 1; v; })")),
        ("a.c", function("return LIKELY(«f(x)»);", "#define LIKELY(v) __builtin_expect(v, 1)")),
        ("a.c", function("return _Generic(f(1), int: «f(2)»);")),
        ("a.c", function("x = va_arg(ap, int *);\nreturn «f(x)»;")),
        ("a.c", function("return «ops->f(x)»;")),
        ("a.c", function("switch (x) { case'\"': return «f(x)»; }")),
        ("a.c", function("#if 0\nit's off\n#else\nreturn «f(x)»;\n#endif")),
        ("a.c", function("#ifndef A\n#define A\n#ifdef A\nreturn «f(x)»;\n#endif\n#endif")),
        ("a.c", function("int y = 1 ] 2;") + function("return «f(x)»;")),
        ("a.c", function("EACH(i)\n    «f(i)»;", "#define EACH(i) for (int i = 0; i < 2; i++)")),
        ("a.cpp", function('say("%" SIZE_FORMAT "\\n", «f(x)»);')),
        ("a.h", function("    «f(x)»;")),
        ("a.cpp", function("    «f(x)»;")),
        ("a.cpp", function("return «n::f<1, 2>(1'000)» + «o.template f<int>(2'0)»;")),
        ("a.cpp", function("«f([] { return «f(1)»; })»;")),
        ("a.cpp", "struct A { int m = «f(1)»; A(int a = «f(2)») : m(«f(a)») {} };\n"),
        ("a.cpp", "class OUTSIDE(1) A : B { A(); int g() const { return «f(1)»; } };\n"),
        ("a.cpp", function("struct STAT s{«f(1)»};")),
        ("a.cpp", "TEST(Suite, Name) { «f(1)»; }\n"),
        ("a.h", "#define API\nclass API A { public: A(); int g() const { return «f(1)»; } };\n"),
    ],
)
def test_other_sites_get_the_macro(tmp_path, name, shape):
    source = shape.replace("«", "").replace("»", "")
    expected = shape.replace("«", "AVXSCHED_CALL(").replace("»", ")")
    assert marked(tmp_path, source, name).replace(INCLUDE, "") == expected


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.c", "int f(int);\nint (f)(int);\nint f(int x) { return x; }\nint (*p)(int) = f;\n"),
        ("a.c", function('/* f(1) */ // f(2) \\\n f(3);\nputs("\\" f(4)"); ff(5); _f(6);')),
        ("a.c", function("extern T f(T);\ng(f, x);\nreturn (f ? g : h)(x) + (f.g)(x);")),
        ("a.c", function("extern int f(int);\nreturn sizeof f(1) + sizeof(g(f(2)));")),
        ("a.c", function("__typeof__(f(1)) y = 0;\nreturn y;")),
        ("a.c", "#define f(x) (x)\n#if defined(f)\n#endif\n"),
        ("a.c", function("with_avx();\nwhile (x--)\n    f(x);\nwithout_avx();")),
        ("a.cpp", function('decltype(f(1)) y = noexcept(f(2));\nputs(R"x(")" f(3) )x");')),
        ("a.cpp", "class FROM_OUTSIDE f {\npublic:\n    f() = default;\n    T f(U);\n};\n"),
        ("a.cpp", "struct A { virtual int f(int) = 0; };\nint A::f(int) { return 0; }\n"),
    ],
)
def test_what_is_no_unmarked_call_is_left_alone(tmp_path, name, source):
    patch = plan(write(tmp_path, {name: source}))
    assert not patch.changes and not patch.refused


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("a.c", "#define SEND(x) \\\n    @f(x)\n", "macro body"),
        ("a.c", "#define send_data @f\n", "macro body"),
        ("a.c", function("return *@f(&(int){1});"), "compound literal"),
        ("a.c", function("return *@f(ONE);", "#define ONE &(int){1}"), "compound literal"),
        ("a.c", function("return @f(1\n#if A\n, 2\n#endif\n);"), "directive"),
        ("a.c", function("x = = @f(x) ];"), "did not parse"),
        ("a.c", "@f(1);\n", "did not parse"),
        ("a.c", function("unknown_loop(i)\n    @f(x);"), "declaration"),
        ("a.c", function("assert(@f(x));", "#include <assert.h>"), "spelling"),
        ("a.c", function("say(@f(x));", "#define S(v) #v\n#define say(v) g(S(v))"), "spelling"),
        ("a.c", function("EXPECT_EQ(@f(x), 1);"), "outside the tree"),
        ("a.c", function("if (x) @f(x);", "#define f(v) do { g(v); } while (0)"), "plain call"),
        ("a.c", function("switch (x) { case @f(1): break; }"), "constant"),
        ("a.c", function("f(x);\nreturn ops->@f(x);"), "struct member"),
        ("a.cpp", "constexpr int g() { return @f(1); }\n", "constant"),
        ("a.cpp", function("std::array<int, @f(1)> a;"), "constant"),
        ("a.cpp", function("if constexpr (@f(1)) {}"), "constant"),
        ("a.cpp", function("const int n = @f(1);", "constexpr int f(int);"), "constant"),
        ("a.cpp", "Widget w(@f(x));\n", "declaration"),
        ("a.c", "void g(int n, int a[@f(n)]) {}\n", "constant"),
        ("a.c", function("static int n = @f(1);"), "constant"),
        ("a.c", function("return @f(x) * 5;", "#define f(v) g(v) + 1"), "plain call"),
        ("a.c", function("if (x) @f(x);", "#define f(v) g(v), h(v)"), "plain call"),
        ("a.c", function("if (x) @f(x) = 1;", "#define f(v) (*g(v))"), "plain call"),
        ("a.c", function("if (x) @f(x) = 1;", "#define f(v) foreign(v)"), "outside the tree"),
        *(
            ("a.c", function(use, f"{definition}\n#define LEN(v) sizeof(v)"), reason)
            for use, reason in (
                ("return LEN(@f(x));", "plain call"),
                ("return va_arg((@f(x)), int);", "outside the tree"),
                ('asm("" : "=r"(@f(x)));', "constant"),
            )
            for definition in (
                "#define f(p) ((p)->name)",
                "#define f(i) table[i]",
                "#define f(v) v",
                "#define f(v) (global)",
                "#define f at\n#define at(p) \\\n (*g(p))",
            )
        ),
        ("a.c", function("return @f(x);", "#define f(v) _Generic(v, int: table)"), "built into"),
        ("a.c", function("if (x) @f(x);", '#include "absent.h"'), "absent.h was not found"),
        ("a.cpp", function("@f(x);", "template <class f> void h();"), "is a type"),
        ("a.cpp", function("@f(x);", "template <class L> A operator,(const L &, A);"), "comma"),
        ("a.cpp", function("v = @f(x);", '[[gnu::target("avx")]] __m256 f(int);'), "wide vector"),
        ("a.c", function("return ON(p, @f(x));", "#define ON(p, m) (p)->m"), "joins it"),
        ("a.c", function("return RUN(@f, x);", "#define RUN(g, v) g(v)"), "RUN calls it"),
        (
            "a.c",
            function("MUST(1, @f(x));", "#define MUST(n, ...) g_assert(__VA_ARGS__)"),
            "g_assert",
        ),
        ("a.c", function("MUST(@f(x));", "#define MUST(c) EXPECT_TRUE(c)"), "outside the tree"),
        ("a.c", function("@f(X509) *chain;"), "declaration"),
        ("a.c", function("return (T)(p)->@f(x)->n;"), "a cast"),
        ("a.c", function("return !p++->@f(x);"), "did not parse"),
        ("a.c", function("return\n#if A\n1 +\n#else\nops.\n#endif\n@f(x);"), "directive"),
        ("a.c", function("@f(x);", "_Noreturn void f(int);"), "does not return"),
        ("a.c", function("TAIL\nreturn @f(x);", "#define TAIL [[clang::musttail]]"), "tail call"),
        ("a.c", function("@f(x);", "int with_avx(void);"), "a.c:1 has its own with_avx"),
        ("a.c", "#define SEND(x) \\ \n    @f(x)\n", "macro body"),
        ("a.h", "int ns::g();\n" + function("return *@f(&(int){1});"), "compound literal"),
        ("a.h", "constexpr int g() { return @f(1); }\n", "constant"),
        ("a.cpp", "#define CX constexpr\nCX int g() { return @f(1); }\n", "constant"),
        ("a.cpp", "constexpr int f(int);\nint early = @f(1);\n", "constant"),
        ("a.cpp", function("char c{@f(1)};", "constexpr int f(int);"), "constant"),
        ("a.cpp", function("auto l = [] { return @f(1); };", "constexpr int f(int);"), "constant"),
        ("a.cpp", "struct A { explicit(@f<int>()) A(int) {} };\n", "constant"),
        ("a.cpp", function("return g(@f < x, y > (1));"), "comparison"),
        ("a.cpp", function("co_await @f(x);"), "coroutine"),
        ("a.cpp", function("int y = @f(co_await g());"), "coroutine"),
        ("a.cpp", function("co_yield @f(x);"), "coroutine"),
        ("a.cpp", function("LOG(x).@f(1);", "#define LOG(c) if (!c) ; else L()"), "statement"),
        ("a.cpp", function("LOG(INFO).@f(1);"), "starts with LOG"),
        ("a.cpp", function("g(@f(x));", "using R = int &&;\nR f(int &);"), "rvalue reference"),
        ("a.cpp", "export module a;\n" + function("return @f(x);"), "module"),
        ("a.c", function("#pragma GCC unroll 2\nfor (; x < @f(1); x++) {}"), "pragma"),
        ("a.c", function("#if A\n#pragma omp simd\n#endif\nfor (;;) {\n@f(x);\n}"), "pragma"),
        ("a.c", function("SIMD for (;;) @f(x);", '#define SIMD _Pragma("omp simd")'), "pragma"),
        ("a.cu", function("return @f(x);"), "not plain C"),
        ("a.cpp", function("g(@f(x));", "int &&f(int &);"), "rvalue reference"),
        ("a.cpp", function("[[clang::musttail]] return @f(x);"), "tail call"),
    ],
)
def test_an_unsafe_site_is_listed_with_line_and_reason(tmp_path, name, source, reason):
    line = source[: source.index("@")].count("\n") + 1
    write(tmp_path, {"declarations.h": "int g(int);\n", name: source.replace("@", "")})
    (call,) = plan(tmp_path).refused
    assert (call.path, call.line) == (name, line)
    assert reason in call.refusal


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("a.c", '#define _GNU_SOURCE\n#include "config.h"\n#include <a.h>\n@\n#define N 1\n'),
        ("a.c", '#ifdef HAVE_CONFIG_H\n#include "config.h"\n#endif\n@\n'),
        ("a.c", '#include <a.h>\n@int t[] = {\n#include "table.inc"\n};\n'),
        ("a.c", "#define _GNU_SOURCE\n@#if A\n#include <a.h>\nint a;\n#endif\n"),
        ("a.c", "/* Copyright */\n\n@#if A\nint a;\n#endif\n"),
        ("a.c", "/* Copyright */\n\n@/* About a. */\nint a;\n"),
        ("a.c", "#include <a.h> /* a comment\n   that goes on */\n@"),
        ("a.c", f"#if A\n{INCLUDE}#endif\n@"),
        ("a.h", "#pragma once\n@"),
        ("a.cppm", "module;\n@export module a;\n"),
        ("a.cppm", "module;\n#include <a.h>\n@export module a;\n"),
    ],
)
def test_the_include_follows_the_opening_ones_outside_any_if(tmp_path, name, head):
    result = marked(tmp_path, head.replace("@", "") + function("return f(x);"), name)
    assert result.startswith(head.replace("@", INCLUDE))


def test_a_header_gets_the_include_inside_its_guard(tmp_path):
    source = f"#ifndef A_H\n#define A_H\n#include <a.h>\n{function('return f(x);')}#endif\n"
    assert f"#include <a.h>\n{INCLUDE}" in marked(tmp_path, source, "a.h")


def test_targets_narrow_by_place_and_scope(tmp_path):
    source = "int A::g() { return a::f(1) + b::f(2); }\nint *h() {\n  while (f(3)) {}\n}\n"
    tree = SourceTree(write(tmp_path, {"a.cpp": source + DECLARATIONS}))

    def places(*targets):
        return [(call.line, call.column) for call in plan_marks(tree, targets).wrapped]

    assert places(Target("f", "a.cpp:1:34")) == [(1, 34)]
    assert places(Target("a::f")) == [(1, 24), (3, 10)]
    assert plan_marks(tree, [Target("f", "a.cpp:2:1")]).unmatched == [Target("f", "a.cpp:2:1")]
    assert [
        (call.callee, call.in_loop) for call in tree.calls_in("a.cpp") if call.caller == "h"
    ] == [("f", True)]


@pytest.mark.parametrize("definition", ["f(v) g(v, 1)", "f(v) ((int) g(v))", "f g", "f(v) f(v, 0)"])
def test_a_macro_for_a_call_is_wrapped_as_an_argument(tmp_path, definition):
    source = function("return h(f(x));", f"{DECLARATIONS}#define {definition}")
    patch = plan(write(tmp_path, {"a.c": source}))
    assert [call.caller for call in patch.wrapped] == ["caller"]


def test_a_condition_before_a_call_is_not_taken_for_its_result_type(tmp_path):
    write(tmp_path, {"a.cpp": "int f(int);\nint g(bool ok) {\nok && f(2);\nreturn f(1);\n}\n"})
    assert 4 in {call.line for call in plan(tmp_path).wrapped}


def test_macros_that_use_each_other_share_their_hazards(tmp_path):
    macros = "#define A(v) (B(v), #v)\n#define B(v) A(v)"
    patch = plan(write(tmp_path, {"a.c": function("A(f(1));\nB(f(2));", macros)}))
    assert ["spelling" in call.refusal for call in patch.refused] == [True, True]
