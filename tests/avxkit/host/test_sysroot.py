import pytest

from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import Sysroot


@pytest.fixture
def image(tmp_path):
    (tmp_path / "usr/lib").mkdir(parents=True)
    (tmp_path / "usr/lib/libreal.so").touch()
    (tmp_path / "lib").symlink_to("/usr/lib")
    return tmp_path


@pytest.mark.parametrize(
    "target", ["/lib/libreal.so", "libreal.so", "../" * 20 + "usr/lib/libreal.so"]
)
def test_symlinks_are_followed_inside_the_root(image, target):
    (image / "usr/lib/link.so").symlink_to(target)
    assert Sysroot(image).locate("/lib/link.so") == str(image / "usr/lib/libreal.so")


@pytest.mark.parametrize("target", ["/bin/sh", "../" * 20 + "bin/sh", "link.so", "/usr"])
def test_a_link_to_no_file_of_the_image_finds_nothing(image, target):
    (image / "usr/lib/link.so").symlink_to(target)
    assert Sysroot(image).locate("/lib/link.so") is None


def test_host_paths_have_an_inner_spelling_only_under_the_root(image):
    root = Sysroot(image / "usr")
    assert root.inner_path(f"{image}/usr/lib/a") == "/lib/a"
    assert root.inner_path(f"{image}/usr") == "/"
    assert root.inner_path(f"{image}/usr2/a") is None


def test_a_root_must_be_a_directory(image):
    with pytest.raises(AvxkitError, match="not a directory"):
        Sysroot(image / "image.tar")
