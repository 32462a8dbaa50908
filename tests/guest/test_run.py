"""`avxprof run` as an ordinary user, under Yama, on an (emulated) Intel machine."""

import pytest

SCOPE = "/proc/sys/kernel/yama/ptrace_scope"
AS_K10 = ("avxprof", "run", "--cpu", "amdfam10", "--", "sh", "-c")


@pytest.fixture
def scope(guest):
    before = guest.read(SCOPE)
    yield lambda level: guest.write(SCOPE, b"%d" % level)
    guest.write(SCOPE, before)


def test_a_user_needs_no_more_than_yamas_usual_level(guest, scope):
    scope(1)
    output = guest.run(*AS_K10, "cat /proc/cpuinfo | grep -m2 -e ^vendor -e ^flags")
    assert "AuthenticAMD" in output.stdout and "popcnt" in output.stdout
    assert "sse4_1" not in output.stdout
    assert "nothing ran an instruction" in output.stderr


def test_where_yama_leaves_ptrace_to_root_the_remedy_is_named(guest, scope):
    scope(2)
    assert "ptrace_scope=1" in guest.run(*AS_K10, "true", status=125).stderr
