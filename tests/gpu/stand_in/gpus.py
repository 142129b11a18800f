"""Starts TensorFlow on two of the stand-in's GPUs."""

import tensorflow as tf

from kernels.backends import STAND_IN

tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[:2], "GPU")
tf.config.experimental.enable_tensor_float_32_execution(False)
compute_stream = tf.load_op_library(str(STAND_IN / "libhost_kernels.so")).compute_stream
GPUS = [device.name for device in tf.config.list_logical_devices("GPU")]
assert len(GPUS) == 2, "TensorFlow took no GPU from the stand-in; is it tensorflow-cpu?"
