"""Reads device layouts and overflow records with mindstudio-probe. Takes job.pickle and leaves answer.pickle."""

import importlib
import pickle
import sys
import sysconfig
from pathlib import Path

sys.path.insert(0, f"{sysconfig.get_path('purelib')}/msprobe/msaccucmp")

from cmp_utils.constant.const_manager import DD
from dump_parse.dump_data_parser import DumpDataParser, OpDebugInfoParser


def on_host(device, layout, host_layout, host_shape):
    converter = importlib.import_module(f"format_manager.builtin_format_convert.convert_{layout}_to_{host_layout}")
    return converter.convert(device.shape, host_shape, device.ravel())


job = pickle.loads(Path("job.pickle").read_bytes())
parser = DumpDataParser.__new__(DumpDataParser)  # Its constructor wants the command line.
answer = {
    "arrays": [on_host(*case) for case in job["arrays"]],
    "classic": parser._parse_op_debug_old_version("", 0, job["classic"]),
    "newer": OpDebugInfoParser(job["newer"]).parse_op_debug_new_version()["acc_list"]["data"],
    "numbers": {name: number for name, number in vars(DD).items() if name.isupper() or name.startswith("FORMAT_")},
}
Path("answer.pickle").write_bytes(pickle.dumps(answer))
