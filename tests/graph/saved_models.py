"""Small SavedModels of the kinds that people have.

Each function writes one into `folder`, and returns requests for it. Files that it needs while it
is built go beside the folder. Every model has a product that is large enough to rewrite.
"""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf

from layers.checks import normal

from .serving import Request

v1 = tf.compat.v1
WIDTH = 128
X = normal(5, WIDTH)
ROWS = tf.TensorSpec([None, WIDTH], name="x")
WORDS = np.array([b"pear", b"unknown", b"apple", b"fig", b"pear"], object)
DEFAULT = "serving_default"
PREDICT = tf.saved_model.PREDICT_METHOD_NAME


def matrix(seed, rows=WIDTH, columns=WIDTH):
    return normal(rows, columns, seed=seed) / np.float32(np.sqrt(rows))


def text_file(folder, name, text):
    (folder.parent / name).write_text(text)
    return str(folder.parent / name)


def vocabulary_table(path):
    lines = tf.lookup.TextFileIndex
    words = tf.lookup.TextFileInitializer(
        path, tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
    )
    return tf.lookup.StaticHashTable(words, 3)


# ---- TensorFlow 1


@contextlib.contextmanager
def tensorflow1(resources=False):
    """A session on a new graph, with Switch and Merge for control flow."""
    v1.disable_control_flow_v2()
    try:
        with v1.Session(graph=tf.Graph()) as session, v1.variable_scope("", use_resource=resources):
            yield session
    finally:
        v1.enable_control_flow_v2()


def variable(name, *shape, **options):
    return v1.get_variable(name, shape, initializer=v1.zeros_initializer(), **options)


def give_values(session):
    """As training does, so that only the checkpoint holds the weights."""
    session.run(v1.global_variables_initializer())
    for seed, each in enumerate(v1.trainable_variables(), 1):
        shape = each.shape.as_list()
        value = matrix(seed, *shape) if len(shape) == 2 else normal(*shape, seed=seed)
        session.run(each.initializer, {each.initializer.inputs[1]: value})


def dense(x, number, **options):
    kernel = variable(f"dense_{number}/kernel", WIDTH, WIDTH, **options)
    bias = variable(f"dense_{number}/bias", WIDTH)
    return tf.nn.bias_add(tf.matmul(x, kernel), bias)


def signature(inputs, outputs, method=PREDICT):
    infos = tf.nest.map_structure(v1.saved_model.build_tensor_info, (inputs, outputs))
    return v1.saved_model.build_signature_def(*infos, method)


def save(session, folder, signatures, **options):
    give_values(session)
    builder = v1.saved_model.Builder(str(folder))
    builder.add_meta_graph_and_variables(session, ["serve"], signatures, **options)
    builder.save()


def two_layers(folder, resources):
    with tensorflow1(resources) as session:
        x = v1.placeholder(tf.float32, [None, WIDTH])
        y = dense(tf.nn.relu(dense(x, 1)), 2)
        save(session, folder, {DEFAULT: signature({"x": x}, {"y": y})})
    return [Request(DEFAULT, {"x": X}), Request(DEFAULT, {"x": X[:0]})]


def variable_as_an_output(folder):
    with tensorflow1() as session:
        x, gain = v1.placeholder(tf.float32, [None, WIDTH]), variable("gain")
        save(session, folder, {DEFAULT: signature({"x": x}, {"y": dense(x, 1), "gain": gain})})
    return [Request(DEFAULT, {"x": X})]


def estimator(folder):
    """As `tf.estimator` exported a classifier, but with the training ops left in."""
    with tensorflow1() as session:
        path = tf.constant(text_file(folder, "words.txt", "apple\npear\nfig\n"))
        v1.add_to_collection(v1.GraphKeys.ASSET_FILEPATHS, path)
        examples = v1.placeholder(tf.string, [None], "input_example_tensor")
        columns = {
            "x": tf.io.FixedLenFeature([WIDTH], tf.float32),
            "word": tf.io.FixedLenFeature([], tf.string),
        }
        features = tf.io.parse_example(examples, columns)
        halves = {"partitioner": v1.fixed_size_partitioner(2)}
        embeddings = variable("embeddings", 4, WIDTH, **halves)
        ids = vocabulary_table(path).lookup(features["word"])
        x = features["x"] + v1.nn.embedding_lookup(embeddings, ids)
        hidden = dense(x, 1, **halves)  # a signature feeds this, between a product and its relu
        top = tf.nn.relu(dense(tf.nn.relu(hidden), 2))
        logits = tf.matmul(top, variable("logits", WIDTH, 3))
        scores = tf.nn.softmax(logits)
        classes = tf.tile([["a", "b", "c"]], [tf.shape(scores)[0], 1])
        step = v1.train.get_or_create_global_step()
        v1.train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(logits**2), step)
        signatures = {
            DEFAULT: v1.saved_model.classification_signature_def(examples, classes, scores),
            "regression": v1.saved_model.regression_signature_def(examples, logits[:, :1]),
            "predict": signature({"examples": examples}, {"logits": logits, "step": step + 0}),
            "from_hidden": signature({"hidden": hidden}, {"logits": logits}),
        }
        options = {
            "assets_collection": v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            "main_op": v1.tables_initializer(),
            "saver": v1.train.Saver(sharded=True),
            "strip_default_attrs": True,
        }
        save(session, folder, signatures, **options)
    records = np.array([_example(x, word) for x, word in zip(X, WORDS, strict=True)], object)
    return [
        Request(DEFAULT, {"inputs": records}),
        Request("regression", {"inputs": records}),
        Request("predict", {"examples": records}),
        Request("from_hidden", {"hidden": X}),
    ]


def _example(x, word):
    example = tf.train.Example()
    example.features.feature["x"].float_list.value.extend(x)
    example.features.feature["word"].bytes_list.value.append(word)
    return example.SerializeToString()


def switch_and_merge(folder):
    with tensorflow1() as session:
        x, steps = v1.placeholder(tf.float32, [None, WIDTH]), v1.placeholder(tf.int32, [])
        left, right, looped = (variable(name, WIDTH, WIDTH) for name in "abc")
        positive = x[0, 0] > 0
        h = dense(x, 1) * v1.cond(positive, lambda: 2.0, lambda: -3.0)
        h = v1.cond(positive, lambda: tf.nn.relu(h @ left), lambda: h @ right)
        _, h = v1.while_loop(
            lambda i, _: i < steps, lambda i, h: (i + 1, tf.tanh(h @ looped)), (0, h)
        )
        assert {"Switch", "Merge", "Enter"} <= {op.type for op in session.graph.get_operations()}
        save(session, folder, {DEFAULT: signature({"x": x, "steps": steps}, {"y": dense(h, 2)})})
    return [Request(DEFAULT, {"x": x, "steps": n}) for x in (X, -X) for n in (0, 2)]


def _counter_requests(reader, writer):
    read = Request(reader, {"x": X})
    write = Request(writer, {"amount": np.float32(4)})
    return [read, write, read, write, read]


def counter(folder, reader, writer):
    """The names decide whether the signature that reads or the one that writes sorts first."""
    with tensorflow1() as session:
        x, amount = v1.placeholder(tf.float32, [None, WIDTH]), v1.placeholder(tf.float32, [])
        gain = variable("gain")
        signatures = {
            reader: signature({"x": x}, {"y": dense(x, 1) * gain}),
            writer: signature({"amount": amount}, {"gain": v1.assign_add(gain, amount)}),
        }
        save(session, folder, signatures)
    return _counter_requests(reader, writer)


def two_meta_graphs(folder, tags):
    """Both restore from one set of variables. The one for training changes them."""
    builder = v1.saved_model.Builder(str(folder))
    with tensorflow1() as session:
        x = v1.placeholder(tf.float32, [None, WIDTH])
        signatures = {DEFAULT: signature({"x": x}, {"y": dense(x, 1)})}
        give_values(session)
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
    with tensorflow1():
        x = v1.placeholder(tf.float32, [None, WIDTH])
        y = tf.tanh(dense(x, 1))
        signatures = {DEFAULT: signature({"x": x}, {"y": y})}
        if "train" in tags:
            loss = tf.reduce_sum(y**2)
            with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.01).minimize(loss)]):
                signatures["step"] = signature({"x": x}, {"loss": tf.identity(loss)})
        builder.add_meta_graph(tags, signatures)
    builder.save()
    names = [DEFAULT, "step", DEFAULT] if "train" in tags else [DEFAULT]
    return [Request(DEFAULT, {"x": X}), *(Request(name, {"x": X}, tags) for name in names)]


def unusual_inputs(folder):
    with tensorflow1(resources=True) as session:
        inputs = {
            "UserID": v1.placeholder(tf.int64, [None]),
            "image/encoded": v1.placeholder(tf.string, [None]),
            "clicks": v1.sparse_placeholder(tf.float32, [None, 10]),
        }
        pixels = tf.io.decode_raw(inputs["image/encoded"], tf.uint8, fixed_length=WIDTH)
        x = tf.cast(pixels, tf.float32) / 255
        x += tf.gather(variable("users", 7, WIDTH), inputs["UserID"])
        x += tf.sparse.sparse_dense_matmul(inputs["clicks"], variable("items", 10, WIDTH))
        outputs = {"Scores/raw:0": dense(x, 1), "UserID": inputs["UserID"]}
        save(session, folder, {DEFAULT: signature(inputs, outputs, "acme/rank")})
    clicks = v1.SparseTensorValue(np.int64([[0, 1], [4, 9]]), np.float32([1, 2]), np.int64([5, 10]))
    given = {"UserID": np.int64([0, 6, 2, 2, 1]), "image/encoded": WORDS, "clicks": clicks}
    return [Request(DEFAULT, given)]


# ---- TensorFlow 2


class Tagger(tf.Module):
    def __init__(self, folder):
        self.first, self.second, self.third = (tf.Variable(matrix(seed)) for seed in (1, 2, 3))
        self.embeddings = tf.Variable(matrix(4, 4))
        self.gain_file = tf.saved_model.Asset(text_file(folder, "gain.txt", "2.5"))
        self.words = vocabulary_table(text_file(folder, "words.txt", "apple\npear\nfig\n"))
        self.boosts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0)
        self.boosts.insert(tf.constant([7], tf.int64), [3.0])

    @tf.function(input_signature=[ROWS])
    def __call__(self, x):
        return tf.nn.relu(x @ self.first)

    @tf.function(input_signature=[ROWS])
    def embed(self, x):
        return {"y": self(x) @ self.second * tf.strings.to_number(tf.io.read_file(self.gain_file))}

    @tf.function(input_signature=[ROWS])
    def in_no_signature(self, x):
        return tf.tanh(x @ self.third)

    @tf.function
    def tag(self, words, users):
        x = tf.gather(self.embeddings, self.words.lookup(words))
        return {"tags": x @ self.third * self.boosts.lookup(users)[:, None]}

    @tf.function
    def boost(self, users):
        self.boosts.insert(users, tf.fill(tf.shape(users), -2.0))
        return {"size": self.boosts.size()}


def module(folder):
    tagger = Tagger(folder)
    words, users = tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.int64, "UserID")
    signatures = {
        "embed_rows": tagger.embed,
        "tag_words": tagger.tag.get_concrete_function(words, users),
        "boost_users": tagger.boost.get_concrete_function(users),
    }
    tf.saved_model.save(tagger, folder, signatures)
    (folder / "assets.extra" / "notes").mkdir(parents=True)
    (folder / "assets.extra" / "notes" / "card.txt").write_text("A tagger")
    tag = Request("tag_words", {"words": WORDS, "UserID": np.int64([7, 8, 9, 7, 8])})
    boost = Request("boost_users", {"UserID": np.int64([8])})
    return [Request("embed_rows", {"x": X}), tag, boost, tag]


def counting_module(folder, reader, writer):
    """One signature changes a factor and a whole matrix that another reads."""
    root = tf.Module()
    root.fixed, root.changing = tf.Variable(matrix(1)), tf.Variable(matrix(2))
    root.gain = tf.Variable(1.0)

    @tf.function(input_signature=[ROWS])
    def read(x):
        return {"y": tf.tanh(x @ root.fixed * root.gain) @ root.changing}

    @tf.function(input_signature=[tf.TensorSpec([])])
    def write(amount):
        root.changing.assign(tf.transpose(root.changing))
        return {"gain": root.gain.assign_add(amount / 8)}

    tf.saved_model.save(root, folder, dict(sorted({reader: read, writer: write}.items())))
    return _counter_requests(reader, writer)


def save_function(folder, function, specs, **held):
    root = tf.Module()
    for name, value in held.items():
        setattr(root, name, value)
    tf.saved_model.save(root, folder, tf.function(function, specs, autograph=False))


def old_optimizer(folder):
    """Python's loader cannot make the slots of this optimiser."""
    w, optimizer = tf.Variable(matrix(1)), v1.train.AdamOptimizer()
    optimizer.apply_gradients([(matrix(2), w)])
    save_function(folder, lambda x: {"y": x @ w}, [ROWS], w=w, optimizer=optimizer)
    return [Request(DEFAULT, {"x": X})]


def gpt2(folder):
    """The attention and the tied output layer, as transformers writes them."""
    table, qkv = tf.Variable(matrix(1, 256)), tf.Variable(4 * matrix(2, WIDTH, 3 * WIDTH))

    def logits(ids):
        batch, length = tf.shape(ids)[0], tf.shape(ids)[1]
        projected = tf.reshape(tf.gather(table, ids), [-1, WIDTH]) @ qkv
        parts = tf.split(tf.reshape(projected, [batch, length, 3 * WIDTH]), 3, 2)
        q, k, v = (tf.transpose(tf.reshape(p, [batch, length, 4, 32]), [0, 2, 1, 3]) for p in parts)
        scores = tf.matmul(q, k, transpose_b=True) / tf.sqrt(tf.cast(tf.shape(k)[-1], tf.float32))
        queries, keys = tf.shape(scores)[2], tf.shape(scores)[3]
        b = tf.cast(tf.range(queries)[:, None] >= tf.range(keys) - keys + queries, tf.float32)
        b = tf.reshape(b, [1, 1, queries, keys])
        heads = tf.nn.softmax(scores * b - 1e4 * (1 - b)) @ v
        h = tf.reshape(tf.transpose(heads, [0, 2, 1, 3]), [batch, length, WIDTH])
        return {"logits": tf.matmul(h, [table], transpose_b=True)}

    save_function(folder, logits, [tf.TensorSpec([None, None], tf.int32)], held=[table, qkv])
    ids = np.random.default_rng(0).integers(0, 256, (3, 20), np.int32)
    return [Request(DEFAULT, {"ids": ids}), Request(DEFAULT, {"ids": ids[:1, :1]})]


def large_products(folder):
    first, second = tf.Variable(matrix(1, WIDTH, 1024)), tf.Variable(matrix(2, 1024, 512))
    save_function(folder, lambda x: {"y": tf.tanh(x @ first) @ second}, [ROWS], w=[first, second])
    return [Request(DEFAULT, {"x": X})]


def many_tables(folder):
    """Nearly all its weights are embeddings, and no one table is a large share of them."""
    tables = [tf.Variable(normal(20_000, 32, seed=seed)) for seed in range(8)]
    w = tf.Variable(matrix(1, 8 * 32))

    def score(ids):
        rows = [tf.nn.embedding_lookup(table, ids[:, i]) for i, table in enumerate(tables)]
        return {"y": tf.concat(rows, 1) @ w}

    save_function(folder, score, [tf.TensorSpec([None, 8], tf.int64)], held=[*tables, w])
    return [Request(DEFAULT, {"ids": np.random.default_rng(0).integers(0, 20_000, (5, 8))})]


# ---- Keras


def _text_model(library, tokens):
    """Of layers that Keras 2 and Keras 3 have in common."""
    layers = library.layers
    x = layers.Embedding(8, WIDTH)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
    x = layers.BatchNormalization()(layers.Dense(WIDTH)(layers.GlobalAveragePooling1D()(x)))
    return layers.Dense(3, name="scores")(layers.Dropout(0.5)(layers.ReLU()(x)))


def _disturb(model):
    """New biases and norms change nothing, so losing one would go unseen."""
    for seed, weight in enumerate(model.weights):
        weight.assign(weight + 0.05 * normal(*weight.shape, seed=seed))


def keras2(folder):
    import tf_keras  # only here, because it takes seconds to import

    tf_keras.utils.set_random_seed(0)
    text = tf_keras.Input([1], dtype=tf.string, name="text")
    tokens = tf_keras.layers.TextVectorization(vocabulary=["apple", "pear", "fig"])(text)
    model = tf_keras.Model(text, _text_model(tf_keras, tokens))
    _disturb(model)
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(folder)
    return [Request(DEFAULT, {"text": np.array([[b"Pear fig plum"], [b"apple"]], object)})]


def keras2_lstm(folder):
    import tf_keras

    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    recurrent = layers.Bidirectional(layers.LSTM(32))
    model = tf_keras.Sequential([tf_keras.Input([None, 16]), recurrent, layers.Dense(256)])
    specs = [tf.TensorSpec([None, None, 16])]
    save_function(folder, lambda x: {"y": model(x)}, specs, held=model.weights)
    return [Request(DEFAULT, {"x": normal(2, 50, 16)})]


def keras3(folder):
    keras.utils.set_random_seed(0)
    tokens = keras.Input([None], dtype="int32", name="tokens")
    model = keras.Model(tokens, _text_model(keras, tokens))
    _disturb(model)
    model.export(folder, verbose=False)
    return [
        Request(name, {"tokens": np.int32([[1, 2, 7], [3, 0, 0]])}) for name in (DEFAULT, "serve")
    ]


MODELS = {
    "reference variables": functools.partial(two_layers, resources=False),
    "resource variables": functools.partial(two_layers, resources=True),
    "a variable as an output": variable_as_an_output,
    "estimator": estimator,
    "switch and merge": switch_and_merge,
    "counter, reader first": functools.partial(counter, reader="apply", writer="update"),
    "counter, writer first": functools.partial(counter, reader="predict", writer="add"),
    "serve and gpu": functools.partial(two_meta_graphs, tags=("serve", "gpu")),
    "serve and train": functools.partial(two_meta_graphs, tags=("train",)),
    "unusual inputs": unusual_inputs,
    "module": module,
    "module, reader first": functools.partial(counting_module, reader="apply", writer="update"),
    "module, writer first": functools.partial(counting_module, reader="predict", writer="add"),
    "old optimizer": old_optimizer,
    "gpt2": gpt2,
    "large products": large_products,
    "many tables": many_tables,
    "keras 2": keras2,
    "keras 2 lstm": keras2_lstm,
    "keras 3": keras3,
}
