import keras


@keras.saving.register_keras_serializable("fixtures")
class Parent(keras.Layer):
    """A user's layer, which the fixtures name."""

    def build(self, shape):
        self.parts = [
            keras.layers.LayerNormalization(),
            keras.layers.EinsumDense("abc,cde->abde", (None, 2, 4)),
        ]
        for part in self.parts:
            part.build(shape)

    def call(self, x):
        return self.parts[1](self.parts[0](x))


@keras.saving.register_keras_serializable("fixtures")
class OwnConfig(keras.layers.Dense):
    """A user's subclass, whose config has no constraint."""

    def get_config(self):
        return {"name": self.name, "units": self.units}
