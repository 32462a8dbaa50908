"""`make install` and the systemd unit, which runs avxkit as root."""

import subprocess

from fixtures.cache import CHECKOUT


def test_no_unit_is_installed_for_a_command_that_any_user_can_replace(tmp_path):
    for name in ("build/release/avxsched-loader", "open/avxsched"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    (tmp_path / "open").chmod(0o777)
    paths = f"BUILD={tmp_path}/build", f"PREFIX={tmp_path}", f"AVXSCHED={tmp_path}/open/avxsched"
    command = ["make", "-C", CHECKOUT / "avxsched/scheduler", "install", *paths]
    assert f"others can change {tmp_path}/open" in subprocess.check_output(command, text=True)
    assert (tmp_path / "bin/avxsched-loader").exists() and not (tmp_path / "lib").exists()
