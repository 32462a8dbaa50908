"""Calls that tend to run the same wide code as one that was seen, though rarely in a short run."""

import re
from collections.abc import Iterable

# The entry points of one library that encrypt, decrypt or hash.
_FAMILIES = (
    """SSL_read SSL_write SSL_do_handshake SSL_shutdown SSL_accept SSL_connect SSL_peek SSL_read_ex
    SSL_write_ex SSL_peek_ex SSL_read_early_data SSL_write_early_data""",
    "gnutls_record_recv gnutls_record_send gnutls_handshake gnutls_bye",
    "mbedtls_ssl_read mbedtls_ssl_write mbedtls_ssl_handshake mbedtls_ssl_close_notify",
    "EVP_EncryptUpdate EVP_EncryptFinal_ex EVP_DecryptUpdate EVP_DecryptFinal_ex",
    "EVP_CipherUpdate EVP_CipherFinal_ex",
    "EVP_DigestUpdate EVP_DigestFinal_ex EVP_Digest",
)
_OPPOSITES = (
    ("read", "write"),
    ("recv", "send"),
    ("encrypt", "decrypt"),
    ("encode", "decode"),
    ("compress", "decompress"),
    ("compress", "uncompress"),
    ("deflate", "inflate"),
    ("pack", "unpack"),
    ("seal", "open"),
    ("sign", "verify"),
    ("forward", "backward"),
)


def related_names(names: Iterable[str]) -> list[str]:
    """Candidates only: the caller checks that the program has such calls."""
    related: list[str] = []
    for name in names:
        for family in map(str.split, _FAMILIES):
            related += family if name in family else []
        for pair in _OPPOSITES:
            for word, opposite in (pair, pair[::-1]):
                related.append(re.sub(rf"(?<![a-z]){word}", opposite, name))
                related.append(name.replace(word.title(), opposite.title()))
    return list(dict.fromkeys(related))
