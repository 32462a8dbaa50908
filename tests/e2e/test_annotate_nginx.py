"""Debian's stripped nginx is recorded, and the source of a newer nginx is annotated."""

import re

from fixtures import nginx
from tests.commands import needs_cpu, run


@needs_cpu("avx2")
def test_sites_of_a_stripped_nginx(tmp_path):
    site = nginx.make_site(tmp_path / "site")
    profile = tmp_path / "nginx.profile"
    record = ["avxprof", "record", "-o", profile, "--", *site.command()]
    with nginx.serving(site, record):
        site.load(1)
    result = run("annotate", nginx.copy_source(tmp_path / "source"), "-i", profile)
    wrapped = re.findall(r"^\+ +with_avx\(\);\n +n = (\w+)\(", result.stdout, re.M)
    assert "SSL_write" in wrapped
    assert set(wrapped) <= set(nginx.PAPER_CALLS)
    assert "AVXSCHED_CALL(" not in result.stdout.split("+++ b/src/event/ngx_event_openssl.c")[1]
    assert re.search(r": wrap \(SSL_write in ngx_ssl_write; .*callee's names", result.stderr)
    assert "tight loop" not in result.stderr
    assert all(name in result.stderr for name in nginx.PAPER_CALLS)
    assert re.search(r"avxsched run --wrap \S*SSL_write\S* -- /usr/sbin/nginx\n$", result.stderr)


def test_every_call_of_the_paper_is_wrapped(tmp_path):
    source = nginx.copy_source(tmp_path / "source")
    report = run("annotate", source, "--call", ",".join(nginx.PAPER_CALLS)).stderr
    assert "The patch wraps 5 calls in 2 files.\n" in report


@needs_cpu("avx2")
def test_the_load_generator_gives_nginx_no_site(tmp_path):
    site = nginx.make_site(tmp_path / "site")
    profile = tmp_path / "client.profile"
    with nginx.serving(site, site.command()):
        run("avxprof", "record", "-o", profile, "--", *site.load_command(1))
    result = run("annotate", nginx.copy_source(tmp_path / "source"), "-i", profile)
    assert result.stdout == ""
    assert re.search(r"wrk .*: this program is not built from this tree", result.stderr)
