"""Kernels for which Triton chooses the instructions, fragments, swizzles and descriptors.

Usage: triton_kernels.py FOLDER, which gets each kernel's PTX, sizes and constants as JSON. This is
a program because Triton and TensorFlow each bring an LLVM, and should not share a process.
"""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, depth, STEP: tl.constexpr, WIDTH: tl.constexpr, B_BY_ROWS: tl.constexpr):
    """c[64, WIDTH] = a[64, depth] b. Unless B_BY_ROWS, b is stored as its transpose."""
    rows, columns = tl.arange(0, 64), tl.arange(0, WIDTH)
    sums = tl.zeros((64, WIDTH), tl.float32)
    for start in range(0, depth, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(a + rows[:, None] * depth + k[None, :], k[None, :] < depth, 0)
        if B_BY_ROWS:
            right = tl.load(b + k[:, None] * WIDTH + columns[None, :], k[:, None] < depth, 0)
        else:
            right = tl.load(b + k[:, None] + columns[None, :] * depth, k[:, None] < depth, 0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows[:, None] * WIDTH + columns[None, :], sums)


@triton.jit
def attention(query, key, value, output, keys, SIZE: tl.constexpr):
    """Softmax attention of 64 queries, without a scale."""
    tile = tl.arange(0, 64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    queries = tl.load(query + tile)
    peak, total = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, SIZE), tl.float32)
    for start in range(0, keys, 64):
        scores = tl.dot(queries, tl.trans(tl.load(key + start * SIZE + tile)))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(value + start * SIZE + tile)
        sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    tl.store(output + tile, sums / total[:, None])


@triton.jit
def convert(source, target):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + index, tl.load(source + index).to(target.dtype.element_ty))


def product(operand: str, step: int, width: int, b_by_rows: bool) -> tuple:
    types = [f"*{operand}", f"*{operand}", "*fp32", "i32"]
    return matmul, types, {"STEP": step, "WIDTH": width, "B_BY_ROWS": b_by_rows}


def attending(operand: str, size: int) -> tuple:
    return attention, [*[f"*{operand}"] * 3, "*fp32", "i32"], {"SIZE": size}


# By name and compute capability: the function, its arguments' types and its constants.
KERNELS = {
    ("matmul_float16", 80): product("fp16", 32, 64, True),
    ("matmul_bfloat16", 80): product("bf16", 32, 64, False),
    ("matmul_float32", 80): product("fp32", 16, 64, False),
    ("attention_float16", 80): attending("fp16", 64),
    ("matmul_float16", 90): product("fp16", 64, 128, True),
    ("matmul_bfloat16", 90): product("bf16", 64, 64, False),
    ("attention_bfloat16", 90): attending("bf16", 128),
    ("convert_float16", 90): (convert, ["*fp32", "*fp16"], {}),
    ("convert_bfloat16", 90): (convert, ["*fp32", "*bf16"], {}),
    ("convert_float8_e4m3fn", 90): (convert, ["*fp32", "*fp8e4nv"], {}),
}


def main() -> None:
    for (name, capability), (function, types, constants) in KERNELS.items():
        all_types = [*types, *["constexpr"] * len(constants)]
        signature = dict(zip(function.arg_names, all_types, strict=True))
        # Aligned arguments let Triton copy 16 bytes at a time, in a pipeline.
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
        source = ASTSource(function, signature, constants, aligned)
        options = {"num_stages": 3, "enable_fp_fusion": True}
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        description = {
            "ptx": kernel.asm["ptx"],
            "name": kernel.metadata.name,
            "threads": 32 * kernel.metadata.num_warps,
            "shared": kernel.metadata.shared,
            "constants": constants,
        }
        Path(sys.argv[1], f"{name}_{capability}.json").write_text(json.dumps(description))


if __name__ == "__main__":
    main()
