import stat

import pytest

from tests.annotate.recorded_programs import Program, build_library


@pytest.fixture(scope="session", autouse=True)
def _searches_stop_at_the_tests_own_folder(tmp_path_factory):
    """--revert searches outward for users of the header, up to a folder that is sticky."""
    shared = tmp_path_factory.getbasetemp()
    shared.chmod(shared.stat().st_mode | stat.S_ISVTX)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="session")
def built_shapes(tmp_path_factory, library):
    """With DWARF. Tests that change the source or the binary work on a copy."""
    return Program.create(tmp_path_factory.mktemp("shapes"), "shapes.c", library).build("-g")


@pytest.fixture(scope="session")
def shapes(built_shapes):
    return built_shapes.record()


@pytest.fixture(scope="session")
def server(tmp_path_factory, library):
    """Recorded stripped, with only its exported functions named, like Debian's nginx."""
    program = Program.create(tmp_path_factory.mktemp("server"), "server.c", library)
    return program.build("-s", "-rdynamic").record()
