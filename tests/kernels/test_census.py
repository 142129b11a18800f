def test_every_kernel_was_launched(native):
    kernels = native.cuda_kernels()
    missed = [name for name, (_, _, launches) in kernels.items() if not launches]
    assert kernels and not missed, f"no test launched {' '.join(missed)}"
