"""Holds the recorder to docs/format.md, with a reader that is written from that page alone."""

import re
import struct

import lz4.block
import numpy as np
import pytest
import xxhash

import steptape
from support.commands import ROOT

PAGE = (ROOT / "docs/format.md").read_text()
VECTORS = re.findall(r"^\| (\w+) \| (\d+) \| `([0-9a-f]{16})` \|$", PAGE, re.MULTILINE)


def bytes_after(label):
    return bytes.fromhex(re.search(f"{label}: `([0-9A-F ]+)`", PAGE)[1])


def unzigzag(codes):
    return (codes >> 1) ^ (0 - (codes & 1))


def from_planes(stored, raw_size, width, center, base):
    count = raw_size // width // 64 * 64
    byte_planes = 0 if base else width - 1
    sizes = [count] * byte_planes + [count // 8] * 8 * (width - byte_planes)
    planes, at = [], 4 * len(sizes)
    for size, stored_size in zip(sizes, struct.unpack_from(f"<{len(sizes)}I", stored), strict=True):
        plane, at = stored[at : at + stored_size], at + stored_size
        planes.append(np.frombuffer(plane if stored_size == size else lz4.block.decompress(plane, size), np.uint8))
    bits = np.unpackbits(np.array(planes[byte_planes:]), axis=1, bitorder="little").reshape(-1, 8, count)
    rows = [*planes[:byte_planes], *np.packbits(bits, axis=1, bitorder="little")[:, 0]]
    if not base:
        rows[-1] = unzigzag(rows[-1]) + np.uint8(center)
    codes = np.array(rows).T.copy().view(f"<u{width}").ravel()
    items = unzigzag(codes) + np.frombuffer(base, codes.dtype, count) if base else codes >> 1 | codes << 8 * width - 1
    return items.tobytes() + stored[at:]


def frames(file, file_kind, filters_seen=None):
    data = file.read_bytes()
    assert struct.unpack_from("<8sHHIQQ", data) == (
        bytes_after("Magic"),
        1,
        1,
        file_kind,
        0,
        xxhash.xxh3_64_intdigest(data[:24]),
    )
    offset, payloads = 32, {}
    while offset < len(data):
        sync, kind, codec, filter_, width, stored, raw, step, checksum, argument, seal = struct.unpack_from(
            "<4s4BIIqQII", data, offset
        )
        payload = data[offset + 40 : offset + 40 + stored]
        assert (sync, checksum) == (bytes_after("Sync word"), xxhash.xxh3_64_intdigest(payload))
        assert seal == xxhash.xxh3_64_intdigest(data[offset : offset + 36], seed=offset) % 2**32
        if codec == 1:
            payload = lz4.block.decompress(payload, uncompressed_size=raw)
        if codec == 2:
            payload = from_planes(payload, raw, width, argument, filter_ == 3 and payloads[offset - 8 * argument])
        if filter_ == 1:
            whole = raw - raw % width
            payload = np.frombuffer(payload[:whole], np.uint8).reshape(width, -1).T.tobytes() + payload[whole:]
        assert len(payload) == raw
        if filters_seen is not None:
            filters_seen.append(filter_)
        payloads[offset] = payload
        yield offset, kind, step, payload
        offset += 40 + -(-stored // 8) * 8


@pytest.mark.parametrize("dtype", ["float8_e5m2", "bfloat16", "float32", "float64"])
def test_the_filters_are_as_the_page_says(path, dtype):
    first = np.random.default_rng(0).normal(0, 0.02, 5003).astype(steptape._arrays.numpy_dtype(dtype))
    second = first.copy()
    second.view(f"u{first.itemsize}")[::3] -= 1
    with steptape.Recorder(path, keep="*") as rec:
        for values in (first, second):
            with rec.step():
                rec.parameter("w", values)
    filters = []
    stored = [payload for *_, payload in frames(path / "rank0-attempt0-000000.values", 2, filters)]
    assert (stored, filters) == ([first.tobytes(), second.tobytes()], [2, 3])


def test_the_bytes_are_as_the_page_says(path):
    values = np.arange(300_000, dtype=np.float32)
    with steptape.Recorder(path, keep="*", start_step=5) as rec:
        for _ in range(2):
            with rec.step():
                rec.op("op", outputs=values)
                rec.log("loss", 1)
    steps = list(frames(path / "rank0-attempt0-000000.steps", 1))
    assert [(kind, step) for _, kind, step, _ in steps] == [
        (1, -1),
        (2, 5),
        (3, 5),
        (4, 5),
        (5, 5),
        (3, 6),
        (4, 6),
        (5, 6),
        (6, -1),
        (7, -1),
    ]
    assert struct.unpack("<QQ", steps[-1][3]) == (steps[-2][0], 1)

    blocks = list(frames(path / "rank0-attempt0-000000.values", 2))
    assert [payload for *_, payload in blocks] == [values.tobytes()[: 1 << 20], values.tobytes()[1 << 20 :]]
    for offset, _, _, payload in blocks:
        assert struct.pack("<Q", offset) + xxhash.xxh3_128_intdigest(payload).to_bytes(16, "little") in steps[7][3]
    assert [frame[1:3] for frame in frames(path / "rank0-attempt0-000000.rollup4096", 4)] == [(9, 5)]


@pytest.mark.parametrize(("dtype", "count", "expected"), VECTORS)
def test_the_fingerprints_test_vectors(path, dtype, count, expected):
    array = (np.arange(int(count)) % 7 - 3).astype(steptape._arrays.numpy_dtype(dtype))
    definition = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], definition)
    assert definition["fingerprint"](array.view(f"<u{min(array.itemsize, 4)}").tolist()) == int(expected, 16)
    with steptape.Recorder(path) as rec:
        rec.input("x", array)
    assert steptape.open(path).tensor("x", "initial").summary.fingerprint == int(expected, 16)


def test_the_page_has_test_vectors():
    assert len(VECTORS) == 7
