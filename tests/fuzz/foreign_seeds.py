"""Writes a few valid files for each parser of foreign.cc into the folder given."""

import io
import json
import struct
import sys
import zlib
from pathlib import Path

import numpy as np

from support import dumps


def saved(save, *arguments, **named):
    file = io.BytesIO()
    save(file, *arguments, **named)
    return file.getvalue()


def blocked(layout, shape, groups=1):
    device = dumps.on_device(np.ones(shape, np.float16), layout, groups)
    return dumps.ascend_file(outputs=[dumps.operand(device, layout, shape, "NCHW", groups)])


small = np.arange(6, dtype=">f4").reshape(2, 3)
ckpt = dumps.ckpt_entry("w", (2,), "Float32", bytes(4)) * 2 + dumps.ckpt_entry("s", (0,), "Int8", b"1")
header = json.dumps({"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}, "__metadata__": {}}).encode()
columns = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Type,Shape,Max Value,Min Value,Avg Value,"
counts = "NaN Count,Negative Inf Count,Positive Inf Count,Zero Count,Negative Zero Count"
SEEDS = [
    [saved(np.save, small), saved(np.save, small.T)],
    [saved(np.savez, w=small), saved(np.savez_compressed, w=small)],
    [ckpt, ckpt + b"crc_num" + zlib.crc32(ckpt).to_bytes(10, "big")],
    [struct.pack("<Q", len(header)) + header + bytes(4)],
    [dumps.graph_file([("Default/A-op1", "A", ["w", "cst1"], [(2,), (3,)])], {"w": (2,)}, [("cst1", 1)])],
    [
        *(blocked(layout, (1, 2, 1, 2)) for layout in ("NC1HWC0", "FRACTAL_Z", "FRACTAL_Z_C04", "C1HWNCoC0")),
        *(blocked(layout, (1, 2, 1, 1, 2)) for layout in ("NDC1HWC0", "FRACTAL_Z_3D")),
        *(blocked(layout, (2, 3)) for layout in ("FRACTAL_NZ", "FRACTAL_ZZ")),
        blocked("FRACTAL_Z", (4, 2, 1, 1), 2),
        dumps.ascend_file([dumps.operand(dumps.classic_overflow(core=(1, 2)))], op_name="a/b"),
        dumps.ascend_file([dumps.operand(dumps.newer_overflow(1, 2)[:112])]),
    ],
    [b'{"AI Core": {"stream_id": 1, "task_id": "0x2", "status": 32}}'],
    [
        f'{columns}L2Norm Value,MD5\nA,B,1,2,3,input,0,float32,"(2,3)",inf,0,1,nan,abc,\n'.encode(),
        f'{columns}{counts}\nA,B,1,2,3,output,0,int8,"(5)",1,-1,0,1,0,1,1,1\n'.encode(),
    ],
    [
        b"Conv2D.a.b-op1.1.2.1700000000000000.output.0.NC1HWC0.Float32.npy",
        b"Add.a_b.1.2.1700000000000000.4.0.1.2",
        b"Default--a-op1_input_0_shape_2_3_kNumberTypeFloat32_FRACTAL_Z.bin",
    ],
]

for parser, seeds in enumerate(SEEDS):
    for number, seed in enumerate(seeds):
        Path(sys.argv[1], f"seed-{parser}-{number}").write_bytes(bytes([parser]) + seed)
