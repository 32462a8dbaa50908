import pytest

from annotate.sites.choose import related_names
from annotate.sites.system_code import string_routine
from avxkit.binary.native import source_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SSL_write@OPENSSL_3.0.0", "SSL_write"),
        ("kernel.constprop.0.isra.0", "kernel"),
        ("void ns::Box<std::pair<int, int> >::fill<char>(int (*)(long)) const &", "fill"),
        ("(anonymous namespace)::mix[abi:cxx11](char const*) [clone .cold]", "mix"),
        ("main::{lambda(long)#1}::operator()(long) const", "operator()"),
        ("Matrix::operator<<(int)", "operator<<"),
        ("operator_table", "operator_table"),
    ],
)
def test_source_name(name, expected):
    assert source_name(name) == expected


@pytest.mark.parametrize(
    ("name", "routine"),
    [
        ("memcpy", "memcpy"),
        ("__memset_chk", "memset"),
        ("__memmove_avx512_unaligned_erms", "memmove"),
        ("__strncasecmp_l_evex", "strncasecmp"),
        ("stream_encode", None),
        ("memory_scrub", None),
    ],
)
def test_string_routine(name, routine):
    assert string_routine(name) == routine


@pytest.mark.parametrize(
    ("seen", "related"),
    [
        ("SSL_write", "SSL_do_handshake"),
        ("ZSTD_compressStream", "ZSTD_decompressStream"),
        ("BrotliEncode", "BrotliDecode"),
        ("inflate", "deflate"),
    ],
)
def test_related_names(seen, related):
    assert related in related_names([seen])
