"""Seeded random scripts on random nets, for any `caffe` module, Caffe 1.0's (Python 3.6) included.

    scripts.py OUT.pickle FIRST COUNT [--oracle=liboracle.so | --poison=liboracle.so] [--gpu]

writes all that each script saw. --portable leaves out what Caffe 1.0 would do in another way.
"""

import argparse
import ctypes
import os
import pickle
import random
import tempfile

import numpy as np

import caffe


class Stop(Exception):
    pass


class Wave(caffe.Layer):
    """y = x + w * sin(x)"""

    stops = False

    def setup(self, bottom, top):
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        if Wave.stops:
            raise Stop
        top[0].data[...] = bottom[0].data + self.blobs[0].data * np.sin(bottom[0].data)

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * np.sin(bottom[0].data)).sum()
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * (1 + self.blobs[0].data * np.cos(bottom[0].data))


def random_net(pick, portable):
    """Blocks that keep 4 channels, and then a classifier or a plain output."""
    lines = ["force_backward: true"] if pick.random() < 0.5 else []

    def add(kind, bottoms, top=None, fields=""):
        name = f"{kind}{len(lines)}".lower()
        wires = " ".join(f'bottom: "{bottom}"' for bottom in bottoms)
        lines.append(
            f'layer {{ name: "{name}" type: "{kind}" {wires} top: "{top or name}" {fields} }}'
        )
        return top or name

    def then(kind, x, fields=""):
        return add(kind, [x], x if pick.random() < 0.6 else None, fields)

    def conv(x):
        size = pick.choice([1, 3])
        frozen = "param { lr_mult: 0 }" if pick.random() < 0.15 and not portable else ""
        sizes = (
            f"num_output: 4 kernel_size: {size} pad: {size // 2} group: {pick.choice([1, 1, 4])}"
        )
        return add("Convolution", [x], fields=f"convolution_param {{ {sizes} }} {frozen}")

    def normalised(x):
        stored = pick.choice(["true", "false"])
        x = then("BatchNorm", conv(x), f"batch_norm_param {{ use_global_stats: {stored} }}")
        return then("ReLU", then("Scale", x, "scale_param { bias_term: true }"))

    blocks = [
        lambda x: then("ReLU", conv(x)),
        lambda x: then("TanH", conv(x)),
        normalised,
        lambda x: then("ReLU", add("Eltwise", [x, conv(x)])),
        lambda x: add("Pooling", [conv(x)], fields="pooling_param { pool: AVE kernel_size: 2 }"),
        lambda x: conv(add("Concat", [conv(x), add("Sigmoid", [x])])),
        lambda x: then("PReLU", conv(x)),
        lambda x: add("Softmax", [conv(x)]),
        lambda x: add(
            "Eltwise",
            [conv(x), conv(x)],
            fields=f"eltwise_param {{ operation: {pick.choice(['PROD', 'MAX'])} }}",
        ),
        lambda x: conv(
            add("Reshape", [conv(x)], fields="reshape_param { shape { dim: [0, 0, -1, 0] } }")
        ),
        lambda x: add("Python", [x], fields='python_param { module: "scripts" layer: "Wave" }'),
    ]
    if not portable:
        blocks.append(lambda x: then("Dropout", conv(x)))
        blocks.append(lambda x: then("Power", conv(x), "power_param { scale: 0.5 shift: 0.1 }"))
    add("Input", [], "label", "input_param { shape { dim: 3 } }")
    x = add("Input", [], "data", "input_param { shape { dim: [3, 4, 7, 7] } }")
    if not portable and pick.random() < 0.2:
        add("Scale", [x], x)
    if pick.random() < 0.3:  # Only here, since equal values after a ReLU would make ties.
        x = add("Pooling", [conv(x)], fields="pooling_param { pool: MAX kernel_size: 2 }")
    for _ in range(pick.randint(1, 4)):
        x = pick.choice(blocks)(x)
    x = add("Pooling", [conv(x)], fields="pooling_param { pool: AVE global_pooling: true }")
    if pick.random() < 0.4:
        x = add("Flatten", [x])
        if not portable and pick.random() < 0.4:
            add("TanH", [x], x)
    x = add("InnerProduct", [x], fields="inner_product_param { num_output: 3 }")
    if pick.random() < 0.5:
        add("TanH", [x], "side")
    add("SoftmaxWithLoss", [x, "label"], "loss")
    if pick.random() < 0.2:
        lines[-1] = lines[-1].replace('top: "loss"', "")
    return "\n".join(lines)


class Script:
    """Each public method is a move. It is made only when Caffe defines its result."""

    def __init__(self, seed, folder, options):
        self.pick, self.numbers = random.Random(seed), np.random.RandomState(seed)
        self.options = options
        self.text = random_net(self.pick, options.portable)
        net_file, solver_file = os.path.join(folder, "net"), os.path.join(folder, "solver")
        with open(net_file, "w") as file:
            file.write(self.text)
        rule = self.pick.choice(["SGD", "Nesterov"])
        with open(solver_file, "w") as file:
            file.write(f'net: "{net_file}" base_lr: 0.05 momentum: 0.5 lr_policy: "fixed" ')
            file.write(f'type: "{rule}" iter_size: {self.pick.choice([1, 1, 2])} random_seed: 1')
        self.solver = caffe.get_solver(solver_file)
        self.net = net = self.solver.net
        self.other = caffe.Net(net_file, caffe.TRAIN)
        self.layers = list(net._layer_names)
        for name, blobs in [*net.params.items(), *self.other.params.items()]:
            for blob in blobs:
                blob.data[...] = self.noise(blob) + name.startswith("batchnorm")
        if options.oracle:
            net.before_forward(lambda index: None)  # Each layer is then a plan of its own.
            for blob in net.blobs.values():
                assert blob.data.shape == blob.diff.shape  # Asking pins them.
        self.seen, self.views = [], []
        self.has_data = self.has_diffs = self.can_go_back = False
        self.events = None
        self.write_input()

    @property
    def weights(self):
        params = self.net.params
        return [blob for name in params if "batchnorm" not in name for blob in params[name]]

    def inner_names(self):
        return [name for name in self.net.blobs if name not in ("label", "loss", "(automatic)")]

    def noise(self, blob):
        return self.numbers.uniform(-0.5, 0.5, tuple(blob.shape)).astype(np.float32)

    def see(self, what, array=0):
        self.seen.append((what, np.array(array)))

    def forward(self):
        for name, array in sorted(self.net.forward().items()):
            self.see(f"forward {name}", array)
        self.has_data = self.can_go_back = True

    def forward_part(self):
        if self.has_data:
            start, end = sorted(self.pick.choices(range(len(self.layers)), k=2))
            start, end = self.layers[start], self.layers[end]
            for name, array in sorted(self.net.forward(start=start, end=end).items()):
                self.see(f"forward from {start} to {end}: {name}", array)

    def went_backward(self):
        # Caffe's Scale, in place, overwrites what its forward pass has saved.
        self.can_go_back = not (self.options.portable and "Scale" in self.text)

    def backward(self):
        if not self.can_go_back:
            self.forward()
        if "side" in self.net.blobs and "force_backward" in self.text and self.pick.random() < 0.5:
            self.net.blobs["side"].diff[...] = self.noise(self.net.blobs["side"])
            self.see("write side diff")
        if self.pick.random() < 0.3:
            middle = self.pick.randrange(1, len(self.layers))
            self.net.backward(end=self.layers[middle])
            self.net.backward(start=self.layers[middle - 1])
            self.see(f"backward in two at {self.layers[middle]}")
        else:
            self.net.backward()
            self.see("backward")
        self.has_diffs = True
        self.went_backward()

    def backward_part(self):
        if self.has_diffs and self.can_go_back:
            end, start = sorted(self.pick.choices(range(len(self.layers)), k=2))
            self.net.backward(start=self.layers[start], end=self.layers[end])
            self.see(f"backward from {self.layers[start]} to {self.layers[end]}")
            self.went_backward()

    def write_between(self):
        self.forward()
        for _ in range(self.pick.randint(1, 2)):
            self.pick.choice(
                [
                    self.write_weights,
                    self.write_input,
                    self.write_inner_blob,
                    self.write_old_view,
                    self.assign_param,
                    self.forward_part,
                ]
            )()
        self.backward()
        for move in self.read_diff, self.read_diff, self.read_param:
            move()

    def write_behind(self):
        """Writes to a blob, and starts a pass at one of the next layers."""
        if self.has_data:
            name = self.write_inner_blob()
            writer = max(
                i for i, layer in enumerate(self.layers) if name in self.net.top_names[layer]
            )
            start = self.layers[min(writer + self.pick.randint(1, 3), len(self.layers) - 1)]
            self.net.forward(start=start)
            self.see(f"forward from {start}")
            self.read_data()

    def step(self):
        count = self.pick.randint(1, 2)
        try:
            self.solver.step(count)
            self.see(f"step {count}")
            self.has_data = self.has_diffs = True
            self.went_backward()
        except Stop:
            self.see("stopped")
        self.see("iter", self.solver.iter)

    def step_with_callbacks(self):
        reads = [self.read_data, self.read_diff, self.read_param, self.stop]
        writes = [
            self.write_weights,
            self.write_input,
            self.write_param_diff,
            self.write_inner_blob,
        ]
        moves = reads + writes + [self.forward, self.forward_part, self.backward]

        def on_event(name):
            if name == "gradients ready":
                self.has_data = self.has_diffs = True
                self.went_backward()
            for _ in range(self.events):
                self.see(name)
                self.pick.choice(moves)()

        if self.events is None:
            self.solver.add_callback(lambda: on_event("start"), lambda: on_event("gradients ready"))
        self.events = self.pick.randint(1, 2)
        self.step()
        self.events = 0

    def stop(self):
        raise Stop

    def stop_in_a_layer(self):
        if self.has_data and "Python" in self.text:
            Wave.stops = True
            try:
                self.net.forward()
            except Stop:
                self.see("stopped in a layer")
            Wave.stops = False

    def add_hook(self):
        layer = self.pick.randrange(len(self.layers))

        def hook(index):
            if index == layer:
                self.see(f"hook {layer}", self.net.blobs[name].data)

        name = (self.net.top_names[self.layers[layer]] or ["data"])[0]
        self.net.after_forward(hook)

    def read_data(self):
        if self.has_data:
            name = self.pick.choice(list(self.net.blobs))
            self.see(f"{name} data", self.net.blobs[name].data)

    def read_diff(self):
        if self.has_diffs:
            name = self.pick.choice([name for name in self.net.blobs if name != "label"])
            self.see(f"{name} diff", self.net.blobs[name].diff)

    def read_param(self):
        name = self.pick.choice(list(self.net.params))
        blob = self.pick.choice(list(self.net.params[name]))
        part = self.pick.choice(["data", "diff"])
        self.see(f"{name} param {part}", getattr(blob, part))

    def write_weights(self):
        index = self.pick.randrange(len(self.weights))
        self.weights[index].data[...] += self.noise(self.weights[index]) / 4
        self.see(f"write weights {index}")

    def write_param_diff(self):
        index = self.pick.randrange(len(self.weights))
        self.weights[index].diff[...] += self.noise(self.weights[index])
        self.see(f"write diff of weights {index}")

    def assign_param(self):
        """From another net, or from another layer of this one."""
        names = [name for name in self.net.params if name.startswith(("conv", "inner"))]
        name, index = self.pick.choice(names), self.pick.randrange(2)
        source = self.pick.choice([self.net, self.other])
        shape = tuple(self.net.params[name][index].shape)
        given = self.pick.choice(
            [n for n in names if tuple(source.params[n][index].shape) == shape]
        )
        self.net.params[name][index] = source.params[given][index]
        self.see(
            f"assign {name} {index} from {given} of {'its' if source is self.net else 'another'} net"
        )

    def keep_view(self):
        index = self.pick.randrange(len(self.weights))
        self.views = self.views[-1:] + [(index, self.weights[index], self.weights[index].data)]
        self.see(f"keep view {index}")

    def write_old_view(self):
        if self.views:
            index, blob, view = self.pick.choice(self.views)
            if self.options.fresh_views:
                view = blob.data
            view *= 0.8
            self.see(f"write old view {index}")

    def write_inner_blob(self):
        if self.has_data:
            name = self.pick.choice(self.inner_names())
            self.net.blobs[name].data[...] = self.noise(self.net.blobs[name])
            self.see(f"write {name}")
            return name

    def write_inner_diff(self):
        if self.has_diffs:
            name = self.pick.choice([*self.inner_names(), list(self.net.blobs)[-1]])
            self.net.blobs[name].diff[...] = self.noise(self.net.blobs[name])
            self.see(f"write {name} diff")

    def write_input(self):
        data, label = self.net.blobs["data"], self.net.blobs["label"]
        data.data[...] = self.noise(data) * 4
        label.data[...] = self.numbers.randint(0, 3, label.count)
        self.see("write input")

    def clear_param_diffs(self):
        self.net.clear_param_diffs()
        self.see("clear_param_diffs")

    def reshape(self):
        shape = self.pick.randint(2, 4), 4, self.pick.randint(6, 9), self.pick.randint(6, 9)
        self.net.blobs["data"].reshape(*shape)
        self.net.blobs["label"].reshape(shape[0])
        if self.pick.random() < 0.5:
            self.net.reshape()
        self.see(f"reshape {shape}")
        self.write_input()
        self.has_data = self.has_diffs = self.can_go_back = False
        if "side" in self.net.blobs and "force_backward" in self.text:
            self.forward()
            self.net.blobs["side"].diff[...] = 0

    def run(self):
        moves = [self.forward, self.backward, self.step] * 2 + [self.read_data, self.read_diff] * 4
        moves += [self.read_param] * 2 + [self.keep_view, self.write_old_view, self.write_weights]
        moves += [self.write_input, self.clear_param_diffs, self.reshape]
        kinds = [
            [self.forward_part, self.write_inner_blob, self.write_behind],
            [self.write_between, self.write_between],
            [self.backward_part, self.backward_part, self.write_inner_diff],
            [self.step_with_callbacks, self.step_with_callbacks, self.stop_in_a_layer],
            [self.assign_param, self.write_param_diff],
        ]
        for kind in kinds:
            moves += kind * (self.pick.random() < 0.5)
        moves += [self.add_hook] * (self.pick.random() < 0.1)
        for _ in range(30):
            self.pick.choice(moves)()
        return self.text, self.seen


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--oracle")
    parser.add_argument("--poison")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--portable", action="store_true")
    parser.add_argument("--fresh-views", action="store_true", help="as a GPU needs")
    options = parser.parse_args()
    if options.oracle:
        ctypes.CDLL(options.oracle).UseOracle()
        caffe.set_engine("blas")
    if options.poison:
        ctypes.CDLL(options.poison).PoisonArenas()
    if options.gpu:
        caffe.set_mode_gpu()
        caffe.set_precision("fp32")
    with tempfile.TemporaryDirectory() as folder, open(options.out, "wb") as out:
        for seed in range(options.first, options.first + options.count):
            print("seed", seed, flush=True)
            pickle.dump((seed, *Script(seed, folder, options).run()), out)


if __name__ == "__main__":
    main()
