"""Attention for servers: one problem of each kind, and indices that lie out of range for it."""

_CACHE = "--ktag=abdc --keys=lengths --mask=causal_bottom_right"
_SCALES = "--attr-scales=key:11+value:7"
_MOST, _LEAST = 2**31 - 1, -(2**31)

CASES = {
    "lengths": f"sdpa --dt=bf16 {_CACHE} --append=true 3x6x2x32:3x3x32x301:3x3x301x32",
    "packed": "sdpa --dt=f16 --packed=4 --keys=packed --mask=causal_top_left --qtag=acbd "
    "--ktag=adbc --vtag=acbd --dtag=acbd 1x4x333x32:1x2x32x333:1x2x333x32",
    "paged": f"sdpa --dt=bf16 {_CACHE} --pages=10 --packed=4 --append=true "
    "1x4x90x32:41x2x32x16:41x2x16x32",
    "int8": f"sdpa --dt=bf16:s8:s8:bf16 {_CACHE} {_SCALES} --pages=12 --append=true "
    "3x4x1x32:36x1x32x24:36x1x24x32",
    "fp8": f"sdpa --dt=f16:f8_e4m3:f8_e4m3:f16 {_CACHE} {_SCALES} --append=true "
    "2x2x70x32:2x2x32x200:2x2x200x32",
}

_TABLE = [[-1, 3, 41, _MOST, 7, 8, _LEAST, 9, 10, 99], *(range(n, n + 10) for n in (11, 21, 31))]
OUT_OF_RANGE = [
    ("lengths", {"key_length": [_LEAST, 1, _MOST]}),
    ("lengths", {"key_length": [0, 302, 301]}),
    ("packed", {"query_offsets": [5, 100, 40, 101, 300], "key_offsets": [-7, 0, 90, 90, _MOST]}),
    ("packed", {"query_offsets": [_LEAST, 1, _MOST, 9, 3], "key_offsets": [9, 8, 333, 7, 0]}),
    (
        "paged",
        {
            "block_table": _TABLE,
            "query_offsets": [2, 72, 73, 0, 88],
            "key_length": [165, 160, 5, 9],
        },
    ),
]
