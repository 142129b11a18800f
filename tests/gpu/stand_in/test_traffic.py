"""The sectors of global memory that the tuned kernels touch, and their bank conflicts."""

import collections
import re

import numpy as np
import pytest

from kernels.backends import EMULATORS, load_native
from kernels.checks import DTYPES, normal

from ..test_images import GENERAL
from . import workloads

# These only read a mask's description, a few bytes for each tile.
MASK_HELPERS = {"attention_index_mask", "attention_summarize"}
TUNED = [n for n in load_native().cuda_kernels() if not GENERAL.search(n) and n not in MASK_HELPERS]

# (kernels, the most bytes of sectors for each byte that they load, and that they store), of which
# the first match holds. A load that all lanes share, such as an entry of a layout, takes a sector.
LIMITS = [
    (r"^(matmul|conv)_", 1.04, 1),
    (r"^sampled_tall16", 1.16, 1),
    (r"^sampled_", 1.08, 1),
    (r"^int8_product", 1.13, 1),
    (r"^int8_quantize", 1, 1.97),  # one byte for each 32 is a multiplier, in a sector of its own
    (r"^norm_grad_means", 1.01, 8),  # all that it stores is three floats a row
    # The sums for the parameters' gradients, which each block stores once, take two half sectors.
    (r"^(norm|epilogue)_grad.*f16", 1.07, 1.34),
    (r"^(norm|epilogue)_grad", 1.08, 1),
    (r"^norm_", 1, 1.06),  # a row's mean and deviation
    (r"^attention_merge", 3.06, 1.42),  # a few hundred bytes for each query of a decoding step
    (r"^attention_(resident|chunked)", 1.01, 1.21),  # the logsumexp, and the parts for that merge
    (r"^attention_", 1.03, 1),
    (r"^cell", 1.25, 1),  # The test's cell reads a slice that starts in the middle of a sector.
    (r"^group_(moments|combine|normalize)_", 1, 1),
    (r"^(channelwise|concat|elementwise|image_epilogue|patches|sum_partials|transpose)_", 1, 1),
]


def total(traffic, kind):
    """What the accesses of one kind needed, and what they used."""
    own = [each for each in traffic if each.kind == kind]
    return np.array([sum(each.needed for each in own), sum(each.used for each in own)])


def count(chip, run):
    gpu = workloads.OneRun(load_native(), EMULATORS[chip])
    with gpu.selected(), gpu.counting_traffic() as traffic:
        run(gpu)
    return traffic


@pytest.fixture(scope="module")
def by_kernel():
    found = collections.defaultdict(list)
    for each in count("emulator", workloads.run_all):
        found[each.kernel].append(each)
    return dict(found)


def check_limits(kernel, traffic):
    conflicts = [each for each in traffic if each.kind == "shared" and each.used > each.needed]
    assert not conflicts
    limits = next(limits for pattern, *limits in LIMITS if re.search(pattern, kernel))
    for kind, limit in zip(("load", "store"), limits, strict=True):
        needed, used = total(traffic, kind)
        assert 0 < used <= limit * needed, f"{kernel} {kind}s {used / needed:.3f} times its bytes"


def test_the_workloads_reach_every_tuned_kernel(by_kernel):
    assert TUNED and not set(TUNED) - set(by_kernel)


@pytest.mark.parametrize("family", sorted({name.split("_")[0] for name in TUNED}))
def test_accesses_are_coalesced_and_free_of_conflicts(by_kernel, family):
    kernels = [name for name in by_kernel if name.startswith(family)]
    assert kernels
    for kernel in kernels:
        check_limits(kernel, by_kernel[kernel])


def test_attention_without_wgmma_too():
    rng = np.random.default_rng(0)
    traffic = count("emulator-86", lambda gpu: workloads.attention(gpu, rng, "bfloat16"))
    assert any(each.opcode.startswith("ldmatrix") for each in traffic)
    for kernel in {each.kernel for each in traffic}:
        check_limits(kernel, [each for each in traffic if each.kernel == kernel])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [768, 8192])
@pytest.mark.parametrize(
    ("op", "inputs", "outputs"),
    [("Norm", ["x"], 1), ("Norm", ["x", "residual"], 2), ("NormGrad", ["dy", "saved"], 1)],
    ids=["forward", "residual", "backward"],
)
def test_a_norm_reads_and_writes_each_byte_once(op, inputs, outputs, width, dtype):
    """What further rows add, once the grid is full and so the parameters cost no more."""
    rng, rows = np.random.default_rng(0), 96 if width == 768 else 24

    def traffic_of(rows):
        arrays = {name: normal(rng, (rows, width), dtype) for name in inputs}
        arrays |= {name: normal(rng, width, dtype) for name in ("gamma", "beta")}
        if op == "NormGrad":
            arrays |= {name: np.ones(rows, np.float32) for name in ("mean", "rstd")}
        return count("emulator", lambda gpu: gpu.run(op, arrays))

    fewer, more = traffic_of(rows), traffic_of(2 * rows)

    def sector_bytes_a_row(kind, in_vectors):
        before, after = (
            total([each for each in traffic if (".v4." in each.opcode) == in_vectors], kind)[1]
            for traffic in (fewer, more)
        )
        return (after - before) / rows

    row_bytes = width * np.dtype(dtype).itemsize
    assert sector_bytes_a_row("load", True) == len(inputs) * row_bytes
    assert sector_bytes_a_row("store", True) == outputs * row_bytes
    # The rest is the row's mean and deviation: written once, and read by each warp that has a part.
    warps = -(-width // (32 * 16))
    statistics = {"load": 0, "store": 2} if op == "Norm" else {"load": 2 * warps, "store": 0}
    for kind, sectors in statistics.items():
        assert sector_bytes_a_row(kind, False) == 32 * sectors
