import dataclasses
import enum
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpsync.cache.keys import encode_key

keys = st.recursive(
    st.integers() | st.text() | st.binary() | st.none(), lambda inner: st.tuples(inner, inner)
)


@given(keys, keys)
def test_different_keys_differ(one, other):
    assert (encode_key(one) == encode_key(other)) == (one == other)


def test_keys_that_read_alike_differ():
    crop, pad, outer = (
        dataclasses.make_dataclass(name, ["x"]) for name in ("crop", "pad", "outer")
    )
    flag = enum.IntFlag("flag", ["a"])
    alike = [1, "1", (1,), frozenset([1]), np.datetime64(1, "ns"), np.timedelta64(1, "ns")]
    alike += [crop(1), ("crop", (1,)), outer(crop(1)), outer(pad(1)), flag(1), flag(2), flag(4)]
    assert len(set(map(encode_key, alike))) == len(alike)


Mode = enum.Enum("Mode", ["TRAIN"])
Flags = enum.Flag("Flags", ["A", "B"])
Crop = dataclasses.make_dataclass("Crop", ["start", "size"])


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("it's é\U0001fae8\n", r'''"it's \xe9\U0001fae8\n"'''),
        ((-1, 0.1, 1e22, True, None, b"\0"), r"(-1, 0.1, 1e+22, True, None, b'\x00')"),
        ([np.int8(1), np.float32(0.5), np.str_("a"), torch.tensor(2)], "(1, 0.5, 'a', 2)"),
        (PurePosixPath("a/b"), "'a/b'"),
        (frozenset([10, 9]), "['', 10, 9]"),
        ((Mode.TRAIN, Flags.A | Flags.B), "(['Mode', 'TRAIN'], ['Flags', 3])"),
        (Crop(1, 2), "['Crop', (1, 2)]"),
        (np.datetime64("1970-01-03"), "['datetime64[D]', 2]"),
    ],
)
def test_the_stored_text_of_keys(key, text):
    assert encode_key(key).decode() == text
