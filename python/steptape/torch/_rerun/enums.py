"""The numbers by which c10, and so a recipe, knows dtypes, layouts and memory formats. Each has its name in `torch`."""

DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"])),
    9: "complex64",
    10: "complex128",
    11: "bool",
    15: "bfloat16",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    25: "float8_e5m2fnuz",
    26: "float8_e4m3fnuz",
    27: "uint16",
    28: "uint32",
    29: "uint64",
    44: "float8_e8m0fnu",
    45: "float4_e2m1fn_x2",
}
# Those that PyTorch converts to float64, which a packed one is not.
FLOATS = frozenset(name for name in DTYPES.values() if "float" in name) - {"float4_e2m1fn_x2"}

_BY_TYPE = {
    "ScalarType": DTYPES,
    "Layout": {0: "strided"},
    "MemoryFormat": dict(enumerate(["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"])),
}


def choices_for(type_name: str) -> dict[int, str]:
    """All that a trace may pass to a parameter of this type, such as "Optional[Layout]". Empty if it is no enum."""
    return next((choices for name, choices in _BY_TYPE.items() if name in type_name), {})
