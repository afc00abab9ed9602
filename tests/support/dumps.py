"""Writes other tools' files from their descriptions, without any of Steptape's code."""

import struct

import ml_dtypes
import numpy as np

TIME = 1_700_000_000_000_000


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Each field is a number and an int, text, bytes, or a list of those."""
    encoded = b""
    for number, value in fields:
        for item in value if isinstance(value, list) else [] if value is None else [value]:
            item = item.encode() if isinstance(item, str) else item
            sized = isinstance(item, bytes)
            encoded += varint(number << 3 | 2 * sized) + (varint(len(item)) + item if sized else varint(item))
    return encoded


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, np.ndarray | np.generic):
        with path.open("wb") as file:
            np.save(file, contents)
    else:
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def ckpt_entry(name, dims, type_name, content):
    return message((1, message((1, name), (2, message((1, list(dims)), (2, type_name), (3, content))))))


def graph_file(nodes, parameters, constants=()):
    """A node is a full name, a type, inputs, and the shape of each float32 output. Constants are keys and integers."""

    def tensor(shape):
        return message((1, 14), (2, message((1, 11), (2, message((1, [message((1, size)) for size in shape]))))))

    def node(number, name, kind, inputs, shapes):
        types = [tensor(shape) for shape in shapes]
        output = message((1, 31), (3, message((1, types)))) if len(types) > 1 else types[0] if types else None
        where = "# In file /usr/site-packages/mindspore/nn/a.py:1/ a/\n# In file train.py:12, 4~9/ b/\n"
        edges = [message((1, each)) for each in inputs]
        return message((1, edges), (2, str(number)), (3, kind), (6, output), (8, name), (9, where))

    graph = message(
        (1, [node(number, *each) for number, each in enumerate(nodes, 1)]),
        (2, "kernel_graph_0"),
        (3, [message((1, name), (2, tensor(shape))) for name, shape in parameters.items()]),
        (5, [message((1, key), (2, message((1, 5), (3, value)))) for key, value in constants]),
    )
    return message((1, 1), (4, graph))


DTYPES = {"float32": 1, "float16": 2, "int8": 3, "uint8": 4, "int32": 7, "int64": 8, "bool": 11, "bfloat16": 27}
FORMATS = {
    "NCHW": 0,
    "NHWC": 1,
    "ND": 2,
    "NC1HWC0": 3,
    "FRACTAL_Z": 4,
    "NC1HWC0_C04": 12,
    "FRACTAL_Z_C04": 13,
    "HWCN": 16,
    "C1HWNCoC0": 25,
    "FRACTAL_ZZ": 28,
    "FRACTAL_NZ": 29,
    "NDC1HWC0": 32,
    "FRACTAL_Z_3D": 33,
    "FRACTAL_ZN_LSTM": 38,
}
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def operand(array, layout="ND", host_shape=None, host_layout=None, groups=None, dtype=None, spare=0):
    return locals()


def ascend_file(inputs=(), outputs=(), op_name=None):
    def shape(sizes):
        return None if sizes is None else message((1, b"".join(map(varint, sizes))))

    def describe(each, size, host_shape, groups):
        array = each["array"]
        original = each["host_layout"] and message((1, "original"), (4, FORMATS[each["host_layout"]]))
        return message(
            (1, each["dtype"] or DTYPES[array.dtype.name]),
            (2, FORMATS[each["layout"]] or None),
            (3, shape(array.shape)),
            (4, original),
            (size, array.nbytes + each["spare"]),
            (host_shape, shape(each["host_shape"])),
            (groups, each["groups"]),
        )

    header = message(
        (1, "2.0"),
        (2, TIME),
        (3, [describe(each, 6, 7, 8) for each in outputs]),
        (4, [describe(each, 5, 6, 7) for each in inputs]),
        (6, op_name),
    )
    payloads = [each["array"].tobytes() + b"\xff" * each["spare"] for each in (*inputs, *outputs)]
    return struct.pack("<Q", len(header)) + header + b"".join(payloads)


def classic_overflow(**flagged):
    """For units among dha, l2 and core, the stream and task that overflowed. The others name an op that did not."""
    payload = bytearray(2048)
    for unit, record, status in (("dha", 0, 512), ("l2", 128, 768), ("core", 256, 1040)):
        struct.pack_into("<6Q", payload, record, 1, *flagged.get(unit, (77, 77)), 0, 0x1000, 0x2000)
        struct.pack_into("<Q", payload, status, 0x20 if unit in flagged else 0)
    return np.frombuffer(payload, np.uint8)


def newer_overflow(stream, task):
    words = [1, stream, task, 0, 0, 0, 0x1000, 0x2000, 3, 0, 0x20]
    payload = struct.pack("<6I11Q", 0x5A5A5A5A, 0, 1, 0, 0, 88, *words)
    return np.frombuffer(payload.ljust(2048, b"\0"), np.uint8)


def _blocks(array, **sizes):
    """Cuts each named axis, a0 and so on, into blocks. The padding is NaN or -1, as a device may leave it."""
    widths = [(0, -size % sizes.get(f"a{axis}", 1)) for axis, size in enumerate(array.shape)]
    padded = np.pad(array, widths, constant_values=-1 if array.dtype.kind == "i" else np.nan)
    shape = []
    for axis, size in enumerate(padded.shape):
        shape += [size // sizes[f"a{axis}"], sizes[f"a{axis}"]] if f"a{axis}" in sizes else [size]
    return padded.reshape(shape)


def _fractal_z(filters, c0):
    """From N, C and any spatial axes."""
    cut = _blocks(filters, a0=16, a1=c0)
    return cut.transpose(2, *range(4, cut.ndim), 0, 1, 3).reshape(-1, cut.shape[0], 16, c0)


def _grouped_fractal_z(filters, groups):
    n, c = filters.shape[:2]
    m = n // groups
    merged = min(groups, np.lcm(np.lcm(c, 16) // c, np.lcm(m, 16) // m))
    diagonals = np.full((-(-groups // merged), merged * m, merged * c, *filters.shape[2:]), np.nan, filters.dtype)
    for group, part in enumerate(np.split(filters, groups)):
        at = group % merged
        diagonals[group // merged, at * m : at * m + m, at * c : at * c + c] = part
    return np.concatenate([_fractal_z(each, 16) for each in diagonals])


def on_device(host, layout, groups=1):
    """`host` is NCHW, NCDHW, or a batch of matrices."""
    c0 = 4 if layout == "NC1HWC0_C04" else 32 if host.itemsize == 1 else 16
    if layout in ("NC1HWC0", "NC1HWC0_C04"):
        device = _blocks(host, a1=c0).transpose(0, 1, 3, 4, 2)
    elif layout == "NDC1HWC0":
        device = _blocks(host, a1=c0).transpose(0, 3, 1, 4, 5, 2)
    elif layout == "FRACTAL_Z":
        device = _fractal_z(host, c0) if groups == 1 else _grouped_fractal_z(host, groups)
    elif layout == "FRACTAL_Z_3D":
        device = np.concatenate([_fractal_z(host[:, :, depth], c0) for depth in range(host.shape[2])])
    elif layout == "FRACTAL_Z_C04":
        rows = _blocks(host, a1=4)[:, 0].transpose(0, 2, 3, 1).reshape(len(host), -1)
        device = _blocks(rows, a0=16, a1=16).transpose(2, 0, 1, 3)
    elif layout == "C1HWNCoC0":
        channels = _blocks(host, a1=c0).transpose(1, 3, 4, 0, 2)
        device = np.where(np.eye(c0, dtype=bool), channels[..., None], np.nan).astype(host.dtype)
    else:
        matrices = np.atleast_2d(host)
        cut = _blocks(matrices.reshape(-1, *matrices.shape[-2:]), a1=16 if layout == "FRACTAL_NZ" else c0, a2=c0)
        device = cut.transpose((0, 3, 1, 2, 4) if layout == "FRACTAL_NZ" else (0, 1, 3, 2, 4))
        device = device.reshape(*matrices.shape[:-2], *device.shape[1:])
    return np.ascontiguousarray(device)


def contents_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
