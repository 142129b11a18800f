"""What depends on how TensorFlow was started: threads, devices and memory statistics."""

import json
import textwrap

from .processes import output_of, run

THREADS = """
    import hashlib
    import sys
    import numpy as np
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(int(sys.argv[1]))
    tf.config.threading.set_inter_op_parallelism_threads(8)
    import tf_blocksparse as bs

    layout = bs.BlockLayout.random((512, 512), 32, 0.3)
    rng = np.random.default_rng(0)
    x = [tf.constant(rng.standard_normal((400, 512), np.float32)) for _ in range(16)]
    shapes = layout.weight_shape, 512, 512
    parameters = [tf.constant(rng.standard_normal(shape, np.float32)) for shape in shapes]

    def branch(x, parameters):
        blocks, gain, bias = parameters
        with tf.GradientTape() as tape:
            tape.watch([x, parameters])
            h = bs.matmul(x, bs.l2_normalize(blocks, layout), layout, bias=bias, activation="gelu")
            y = bs.layer_norm(h, gain)
        return y, tape.gradient(y, [x, parameters], x)

    # Sixteen independent branches fill the pool with callers, which must not wait for each other.
    for jit_compile in (False, True):
        step = tf.function(
            lambda x, parameters: [branch(each, parameters) for each in x],
            jit_compile=jit_compile,
            autograph=False,
        )
        for _ in range(2):
            results = tf.nest.flatten(step(x, parameters))
            print(hashlib.sha256(b"".join(r.numpy().tobytes() for r in results)).hexdigest())
"""


def test_any_number_of_threads_gives_the_same_bits_and_no_deadlock():
    digests = [line for threads in (1, 3) for line in output_of(THREADS, threads).split()]
    assert len(digests) == 8
    assert len(set(digests)) == 1


def test_mirrored_replicas_match_one_device():
    code = """
        import numpy as np
        import tensorflow as tf
        import tf_blocksparse as bs

        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
        tf.config.experimental.enable_tensor_float_32_execution(False)
        gpus = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
        strategy = tf.distribute.MirroredStrategy(
            [*gpus, "/CPU:0", "/CPU:1"][:2], tf.distribute.ReductionToOneDevice()
        )
        layout = bs.BlockLayout.random((32, 32), 8, 0.5)
        rng = np.random.default_rng(0)
        x = rng.standard_normal((2, 5, 32), np.float32)
        values = [rng.standard_normal(shape, np.float32) for shape in (layout.weight_shape, 32)]
        with strategy.scope():
            mirrored = [tf.Variable(value) for value in values]

        def gradients(x, variables):
            with tf.GradientTape() as tape:
                y = bs.matmul(bs.rms_norm(x, variables[1]), variables[0], layout, activation="silu")
            return tape.gradient(y, variables)

        def step(halves):
            parts = strategy.run(lambda x: gradients(x, mirrored), (halves,))
            return [strategy.reduce("sum", part, None) for part in parts]

        halves = strategy.experimental_distribute_values_from_function(
            lambda replica: tf.constant(x[replica.replica_id_in_sync_group])
        )
        whole = gradients(x, [tf.Variable(value) for value in values])
        for run in (step, tf.function(step, autograph=False)):
            for actual, expected in zip(run(halves), whole):
                print(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    """
    errors = [float(line) for line in output_of(code).split()]
    assert len(errors) == 4
    assert all(error < 1e-5 for error in errors)


def test_saving_outputs_lowers_the_peak_memory_of_a_deep_stack():
    """Each product keeps the norm's y, so a layer holds that one tensor instead of two."""
    code = """
        import numpy as np
        import tensorflow as tf
        import tf_blocksparse as bs

        on_gpu = tf.config.list_physical_devices("GPU") and bs.info()["cuda_archs"]
        device = "GPU:0" if on_gpu else "CPU:0"
        layout = bs.BlockLayout(np.eye(8), 32)
        x = tf.random.normal((2048, 256))
        blocks = tf.Variable(tf.random.normal(layout.weight_shape))

        @tf.function(autograph=False)
        def step(x, save):
            with tf.GradientTape() as tape:
                for _ in range(16):
                    x = bs.matmul(bs.fused_norm(x, kind="layer", save=save).y, blocks, layout)
            return tape.gradient(x, blocks)

        def peak(save):
            step(x, save).numpy()
            tf.config.experimental.reset_memory_stats(device)
            step(x, save).numpy()
            return tf.config.experimental.get_memory_info(device)["peak"] / x.numpy().nbytes

        print([peak("input"), peak("output")])
    """
    # Only the BFC allocator counts its bytes, and oneDNN would replace it with its own.
    settings = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_ENABLE_ONEDNN_OPTS": "0"}
    result = run("-c", textwrap.dedent(code), **settings)
    assert result.returncode == 0, result.stderr
    saving_input, saving_output = json.loads(result.stdout)
    assert 16 <= saving_output <= saving_input - 12


def test_memory_levels_off_over_ever_changing_layouts_and_lengths():
    code = """
        from pathlib import Path
        import numpy as np
        import tensorflow as tf
        import tf_blocksparse as bs

        rng = np.random.default_rng(0)
        x, blocks = tf.ones((1, 128)), tf.ones((4096, 1, 1))
        for step in range(5000):
            mask = rng.permutation(128 * 128).reshape(128, 128) < 4096
            bs.matmul(x, blocks, bs.BlockLayout(mask, 1))
            q = tf.ones((1, 1 + step % 97, 1, 4))
            bs.attention(q, q, q, bs.masks.Window(step) & bs.masks.Blocks(mask, 1))
            if step in (2500, 4999):
                print(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
    """
    halfway, end = map(float, output_of(code).split())
    # Had the second half's plans been kept, they would take 200 MiB.
    assert end - halfway < 20
