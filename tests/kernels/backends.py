"""Runs an op of the pybind11 module on NumPy arrays, and checks how it treats its memory."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.machinery
import importlib.util
import math
import mmap
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy the names of the narrow floats)
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "python" / "tf_blocksparse"
STAND_IN = ROOT / "build" / "stand_in"
EMULATORS = {"emulator": 0, "emulator-86": 2, "emulator-75": 3}  # the stand-in's device numbers
# GPU 0 as it is, and as small as an emulated one, so that small inputs reach every kernel.
GPUS = {"gpu": {}, "gpu-small": {"multiprocessors": 3}}
# The int8 and AMX kernels of other processors, with plain code for their intrinsics.
PLAIN_BUILDS = ["plain_amx", "plain_avx2_vnni", "plain_avx512", "plain_avx512_vnni"]
# Each of these shares all but its kernels for packed weights with another build.
PACKED_ONLY_BUILDS = ["amx", "avx512_vnni", "avx2_vnni", "neon_dot"]
POISON = 0xFF  # NaN in every float format
GUARD = 256


@functools.cache
def load_native(folder=PACKAGE):
    """The pybind11 module, without the package round it."""
    name = "tf_blocksparse._native"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    if spec is None:
        raise ImportError(f"there is no _native module in {folder}; build it first")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Backend:
    """Subclasses give allocate, write, read, workspace and launch."""

    has_tf32 = False
    capability = 0  # of the GPU code that runs, which may be older than the chip

    def __init__(self, native):
        self.native, self.tuning = native, {}

    @contextlib.contextmanager
    def tuned(self, **choices):
        """Overrides the CUDA launchers' choices."""
        if self.capability:
            self.native.tune_cuda(**self.tuning | choices)
        try:
            yield
        finally:
            if self.capability:
                self.native.tune_cuda(**self.tuning)

    def call(self, op, inputs, attributes):
        specs = {name: (array.dtype.name, array.shape) for name, array in inputs.items()}
        return self.native.Call(op, attributes, specs)

    def run(self, op, inputs, attributes=None, *, offset=False, aliases=None, tf32=False):
        """Gives the outputs by name, having run the op twice and found the same bits.

        The runs differ in threads or warp order. The first has guard bytes after each buffer, and
        the second the end of the allocation, where a stray read faults. With `offset`, data starts
        one element past an aligned address. `aliases` maps outputs to the inputs they overwrite.
        """
        call = self.call(op, inputs, attributes or {})
        before = self.native.call_counts()[self.counter][op]
        first, second = (
            self._run_once(call, inputs, offset, aliases or {}, tf32, again) for again in (0, 1)
        )
        assert self.native.call_counts()[self.counter][op] >= before + 2
        for name in first:
            assert np.array_equal(_bytes(first[name]), _bytes(second[name])), f"{name} varies"
        return first

    def _run_once(self, call, inputs, offset, aliases, tf32, again):
        buffers = dict(inputs)
        specs = {**call.outputs, "workspace": ("uint8", [self.workspace(call, again)])}
        for name, (dtype, shape) in specs.items():
            if name not in aliases:
                size = math.prod(shape) * np.dtype(dtype).itemsize
                buffers[f"out {name}"] = np.full(size, POISON, np.uint8).view(dtype).reshape(shape)
        homes = {name: aliases.get(name, f"out {name}") for name in specs}

        with contextlib.ExitStack() as stack:
            placed, addresses = {}, {}
            for name, array in buffers.items():
                skew = array.itemsize * offset
                start = GUARD + skew + (-(array.nbytes + skew) % GUARD // 16 * 16 if again else 0)
                image = np.full(start + array.nbytes + (0 if again else GUARD), POISON, np.uint8)
                span = slice(start, start + array.nbytes)
                image[span] = _bytes(array)
                base = stack.enter_context(self.allocate(image.size))
                self.write(base, image)
                placed[name], addresses[name] = (base, image, span), base + start
            targets = {name: addresses[home] for name, home in homes.items()}
            workspace = targets.pop("workspace")
            sources = {name: addresses[name] for name in inputs}
            self.launch(call, sources, targets, workspace, tf32, again)

            for name, (base, image, span) in placed.items():
                after = self.read(base, image.size)
                if name in homes.values():
                    image[span] = after[span]
                    buffers[name] = after[span].copy().view(buffers[name].dtype)
                assert np.array_equal(after, image), f"a stray write in or round {name}"
        return {name: buffers[homes[name]].reshape(spec[1]) for name, spec in call.outputs.items()}


class Cpu(Backend):
    counter = "cpu"
    processors = 3
    _threads = (1, processors)
    _libc = ctypes.CDLL(None)

    def __init__(self, native, isa):
        super().__init__(native)
        self.isa = isa

    @contextlib.contextmanager
    def selected(self):
        previous = self.native.cpu_isa()
        self.native.set_isa(self.isa)
        yield
        self.native.set_isa(previous)

    @contextlib.contextmanager
    def allocate(self, size):
        """Aligned memory that ends as near to an unreadable page as it can."""
        usable = size + -size % mmap.PAGESIZE
        with mmap.mmap(-1, usable + mmap.PAGESIZE, mmap.MAP_PRIVATE) as pages:
            end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + usable
            assert self._libc.mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
            yield (end - size) // GUARD * GUARD

    def write(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def read(self, address, size):
        return np.frombuffer(ctypes.string_at(address, size), np.uint8)

    def workspace(self, call, again):
        return call.cpu_workspace(self._threads[again])

    def launch(self, call, inputs, outputs, workspace, tf32, again):
        call.run_cpu(inputs, outputs, workspace, self._threads[again])


def capability_of(target):
    return int(target.split("_")[1])


class Gpu(Backend):
    counter = "cuda"
    has_tf32 = True

    def __init__(self, native, library="libcuda.so.1", ordinal=0, **tuning):
        super().__init__(native)
        self.driver = ctypes.CDLL(str(library))
        self.context, self.stream, count = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        self.do("cuInit", 0)
        self.do("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), ordinal)
        self.do("cuCtxSetCurrent", self.context)
        # A blocking stream, so that it waits for the copies, which use the default one.
        self.do("cuStreamCreate", ctypes.byref(self.stream), 0)

        def attribute(number):
            self.do("cuDeviceGetAttribute", ctypes.byref(count), number, ordinal)
            return count.value

        self.tuning, self.processors = tuning, tuning.get("multiprocessors") or attribute(16)
        chip = 10 * attribute(75) + attribute(76)
        self.capability = capability_of(native.cuda_target("matmul", chip) or f"sm_{chip}")

    def do(self, function, *arguments):
        """Calls the driver, with integers as 64-bit words."""
        words = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        if result := getattr(self.driver, function)(*words):
            text = ctypes.c_char_p(b"?")
            self.driver.cuGetErrorString(result, ctypes.byref(text))
            raise RuntimeError(f"{function} failed with {result}: {text.value}")

    @contextlib.contextmanager
    def selected(self):
        self.do("cuCtxSetCurrent", self.context)
        self.native.tune_cuda(**self.tuning)
        yield

    @contextlib.contextmanager
    def allocate(self, size):
        address = ctypes.c_uint64()
        self.do("cuMemAlloc_v2", ctypes.byref(address), size)
        try:
            yield address.value
        finally:
            self.driver.cuMemFree_v2(address)  # fails only after a fault, which has been raised

    def write(self, address, array):
        self.do("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)

    def read(self, address, size):
        array = np.empty(size, np.uint8)
        self.do("cuMemcpyDtoH_v2", array.ctypes.data, address, size)
        return array

    def workspace(self, call, again):
        return call.cuda_workspace()

    def launch(self, call, inputs, outputs, workspace, tf32, again):
        call.run_cuda(inputs, outputs, workspace, self.stream.value, tf32)
        self.do("cuStreamSynchronize", self.stream)


@dataclasses.dataclass
class Traffic:
    """One instruction's accesses of one kind, as tests/emulator/ptx/traffic.h counts them."""

    kernel: str
    line: int
    opcode: str
    kind: str  # load, store or shared
    needed: int
    used: int


class Emulator(Gpu):
    """The stand-in driver. Once it is loaded, it is the process's libcuda.so.1."""

    def __init__(self, native, ordinal):
        super().__init__(native, STAND_IN / "libcuda.so.1", ordinal)

    def launch(self, call, inputs, outputs, workspace, tf32, again):
        self.driver.StandInReverseOrder(again)
        super().launch(call, inputs, outputs, workspace, tf32, again)

    @contextlib.contextmanager
    def counting_traffic(self):
        """Gives a list that, afterwards, holds the Traffic of all the kernels that ran."""
        counts, report = [], ctypes.c_char_p()
        self.do("StandInStartCountingTraffic")
        try:
            yield counts
        finally:
            self.do("StandInStopCountingTraffic", ctypes.byref(report))
        for text in report.value.decode().splitlines():
            counts.append(
                Traffic(*(int(word) if word.isdigit() else word for word in text.split()))
            )


@contextlib.contextmanager
def launches(backend):
    """Gives a list that, afterwards, names the CUDA kernels that were launched."""
    names, kernels = [], backend.native.cuda_kernels if backend.capability else dict
    before = kernels()
    yield names
    names += [name for name, state in kernels().items() if state != before[name]]


@functools.cache
def open_backend(native, name):
    if name in GPUS:
        return Gpu(native, **GPUS[name])
    return Emulator(native, EMULATORS[name]) if name in EMULATORS else Cpu(native, name)
