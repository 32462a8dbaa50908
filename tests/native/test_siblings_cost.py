"""The search for siblings on code with very many jumps between two functions."""

import time

from avxkit.binary.native import CodeFile
from avxprof.native import Module
from tests.native.assembly import assemble, function


def test_a_cold_part_that_jumps_back_many_times_is_searched_once(tmp_path):
    places = range(600)
    hot = function("hot", *(f"back{n}: test $1, %dil; jne cold{n}" for n in places))
    cold = function("cold", *(f"cold{n}: test $2, %sil; jne back{n}" for n in places))
    library = assemble(tmp_path, hot + cold)
    start = CodeFile(library).listings(name="hot")[0].function.address

    before = time.process_time()
    assert Module(library, None).siblings([start]) == [[]]
    # One search for each jump takes minutes.
    assert time.process_time() - before < 2
