"""What the embedded cubins and PTX hold, against what the launchers expect of them."""

import re
import struct
import subprocess

import pytest

from kernels.backends import load_native

from .tools import wheel_file

IMAGES = load_native().cuda_images()
KERNELS = load_native().cuda_kernels()
TUNED_FOR = "sm_90"
each_tuned_image = pytest.mark.parametrize(
    "module", [module for module, target in IMAGES if target == TUNED_FOR]
)

# Kernels for any size and alignment, and small helpers. All others are tuned.
GENERAL = re.compile(
    r"ragged|strided|gather|chunked|^(sum_partials|l2_normalize|join|part|gate|index)_"
)
PRODUCTS = r"^(matmul|conv|sampled|product)_"
# (kernels, an instruction that each of them holds)
INSTRUCTIONS = [
    (r"^(norm|epilogue)_(?!.*(ragged|strided))", r"LDG\.E\S*\.128"),
    (r"^(norm|epilogue)_(?!.*(ragged|strided|means))", r"STG\.E\S*\.128"),
    (r"^norm_(?!grad_columns)", r"SHFL\.BFLY"),
    (PRODUCTS + r"(?!.*gather)", r"LDGSTS\.E\S*\.128"),
    (PRODUCTS + r".*_f16$", r"HMMA\.16816\.F32 "),
    (PRODUCTS + r".*_bf16$", r"HMMA\.16816\.F32\.BF16"),
    (PRODUCTS + r".*_tf32$", r"HMMA\.1688\.F32\.TF32"),
    (PRODUCTS + r".*_b?f16$", r"LDSM\.16"),
    (PRODUCTS + r".*_f32$", r"FFMA"),
    (r"^attention_.*(resident|chunked_(?!bf16fma))", r"LDGSTS\.E\S*\.128"),
    (r"^int8_product", r"IMMA\.16816\.S8\.S8"),
    (r"^attention_.*resident", r"HGMMA\.64x64x16\.F32"),
    (r"^attention_.*chunked_(b?f16|tf32)$", r"HMMA"),
]


def sections(elf):
    (table,), (size, count, strings) = (
        struct.unpack_from("<Q", elf, 40),
        struct.unpack_from("<3H", elf, 58),
    )
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * size) for i in range(count)]
    for name, offset, length in headers:
        start = headers[strings][1] + name
        yield elf[start : elf.index(0, start)].decode(), elf[offset : offset + length]


def parameter_bytes(info):
    """Reads a kernel's .nv.info: records of a format, an attribute, and a value or a length."""
    form, attribute, value = struct.unpack_from("<BBH", info)
    return value if attribute == 0x19 else parameter_bytes(info[4 + value * (form == 4) :])


@pytest.mark.parametrize(("module", "target"), IMAGES)
def test_kernels_match_the_catalog(module, target):
    image = IMAGES[module, target]
    if target.startswith("sm_"):
        found = {
            name.removeprefix(".nv.info."): parameter_bytes(data)
            for name, data in sections(image)
            if name.startswith(".nv.info.")
        }
    else:
        entries = re.findall(r"\.entry (\w+)\(\s*\.param [^[]*\[(\d+)\]\s*\)", image.decode())
        found = {name: int(size) for name, size in entries}
    assert found
    assert found == {name: size for name, (home, size, _) in KERNELS.items() if home == module}


def test_every_module_is_built_for_every_target():
    modules = {module for module, _, _ in KERNELS.values()}
    assert set(IMAGES) == {(m, target) for m in modules for target in load_native().cuda_archs()}


def targets_for(capability):
    return {load_native().cuda_target(module, capability) for module, _ in IMAGES}


@pytest.mark.parametrize(
    ("capability", "target"),
    [
        (75, "sm_75"),
        *((capability, "sm_80") for capability in (80, 86, 89)),
        (90, "sm_90"),
        # Tegras take no other chip's cubin.
        *((capability, "compute_80") for capability in (87, 88, 101, 110, 130)),
    ],
)
def test_each_chip_gets_an_image_that_it_can_load(capability, target):
    assert targets_for(capability) == {target}


def dump(folder, module, tool, *options):
    cubin = folder / "image.cubin"
    cubin.write_bytes(IMAGES[module, TUNED_FOR])
    program = wheel_file(f"nvidia-cuda-{tool}", f"bin/{tool}")
    return subprocess.check_output([program, *options, cubin], text=True)


@each_tuned_image
def test_tuned_kernels_do_not_spill(tmp_path, module):
    """Nor do they index an array of registers, which takes a stack frame too."""
    report = dump(tmp_path, module, "cuobjdump", "-res-usage")
    frames = dict(re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", report))
    assert frames.keys() == {name for name, (home, *_) in KERNELS.items() if home == module}
    assert not {name: n for name, n in frames.items() if int(n) and not GENERAL.search(name)}


@each_tuned_image
def test_just_the_kernels_that_may_be_launched_have_a_body(tmp_path, module):
    """The others trap."""
    report = dump(tmp_path, module, "cuobjdump", "-res-usage")
    has_body = {name: int(n) > 4 for name, n in re.findall(r"Function (\w+):\s+REG:(\d+)", report)}
    assert has_body and has_body == {
        name: load_native().cuda_runs_on(name, 90) for name in has_body
    }


@each_tuned_image
def test_the_instructions_that_were_meant(tmp_path, module):
    listing = dump(tmp_path, module, "nvdisasm", "--print-code", "--no-dataflow")
    _, *parts = re.split(r"\.section\s+\.text\.(\w+)", listing)
    assert parts
    missing = [
        (name, instruction)
        for name, code in zip(parts[::2], parts[1::2], strict=True)
        for kernels, instruction in INSTRUCTIONS
        if re.search(kernels, name) and not re.search(instruction, code)
    ]
    assert not missing


def test_each_rule_names_some_kernel():
    for kernels, _ in INSTRUCTIONS:
        assert any(re.search(kernels, name) for name in KERNELS), kernels
