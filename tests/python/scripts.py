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


class Wave(caffe.Layer):
    """y = x + w * sin(x)"""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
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
        lambda x: add("Python", [x], fields='python_param { module: "scripts" layer: "Wave" }'),
    ]
    if not portable:
        blocks.append(lambda x: then("Dropout", conv(x)))
        blocks.append(lambda x: then("Power", conv(x), "power_param { scale: 0.5 shift: 0.1 }"))
    add("Input", [], "label", "input_param { shape { dim: 3 } }")
    x = add("Input", [], "data", "input_param { shape { dim: [3, 4, 7, 7] } }")
    if not portable and pick.random() < 0.2:
        add("Scale", [x], x)
    for _ in range(pick.randint(1, 4)):
        x = pick.choice(blocks)(x)
    x = add("Pooling", [conv(x)], fields="pooling_param { pool: AVE global_pooling: true }")
    x = add("InnerProduct", [x], fields="inner_product_param { num_output: 3 }")
    if pick.random() < 0.5:
        add("TanH", [x], "side")
    add("SoftmaxWithLoss", [x, "label"], "loss")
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
        self.layers = list(net._layer_names)
        self.weights = []
        for name, blobs in net.params.items():
            for blob in blobs:
                if name.startswith("batchnorm"):
                    blob.data[...] = self.noise(blob) + 1
                else:
                    blob.data[...] = self.noise(blob)
                    self.weights.append(blob)
        if options.oracle:
            for blob in net.blobs.values():
                assert blob.data.shape == blob.diff.shape  # Asking pins them.
        self.seen, self.views = [], []
        self.has_data = self.has_diffs = self.can_go_back = False
        self.write_input()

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
            self.can_go_back = False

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
        self.has_diffs, self.can_go_back = True, False

    def step(self):
        count = self.pick.randint(1, 2)
        self.solver.step(count)
        self.see(f"step {count}")
        self.has_data = self.has_diffs = True
        self.can_go_back = False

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
        self.can_go_back = False

    def keep_view(self):
        index = self.pick.randrange(len(self.weights))
        self.views = self.views[-1:] + [(index, self.weights[index].data)]
        self.see(f"keep view {index}")

    def write_old_view(self):
        if self.views:
            index, view = self.pick.choice(self.views)
            if self.options.fresh_views:
                view = self.weights[index].data
            view *= 0.8
            self.see(f"write old view {index}")
            self.can_go_back = False

    def write_inner_blob(self):
        if self.has_data:
            name = self.pick.choice([name for name in self.net.blobs if "convolution" in name])
            if self.options.portable and "split" in name:
                return  # Caffe's Split shares memory.
            self.net.blobs[name].data[...] = self.noise(self.net.blobs[name])
            self.see(f"write {name}")
            self.can_go_back = False

    def write_input(self):
        data, label = self.net.blobs["data"], self.net.blobs["label"]
        data.data[...] = self.noise(data) * 4
        label.data[...] = self.numbers.randint(0, 3, label.count)
        self.see("write input")
        self.can_go_back = False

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
        self.has_data = self.has_diffs = False
        if "side" in self.net.blobs and "force_backward" in self.text:
            self.forward()
            self.net.blobs["side"].diff[...] = 0

    def run(self):
        moves = [self.forward, self.backward, self.step] * 2 + [self.read_data, self.read_diff] * 4
        moves += [self.read_param] * 2 + [self.keep_view, self.write_old_view, self.write_weights]
        moves += [self.write_input, self.clear_param_diffs, self.reshape]
        if self.pick.random() < 0.5:
            moves += [self.forward_part, self.forward_part, self.write_inner_blob]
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
