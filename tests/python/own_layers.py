"""Python layers for the tests."""

import caffe


class Times(caffe.Layer):
    """y = w * x, with w starting at param_str."""

    def __init__(self, parameter):
        super().__init__(parameter)
        self.name = parameter.name

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[0] = float(self.param_str)
        self.top = top[0]
        print("phase", int(self.phase))

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data[0] * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[0] += (top[0].diff * bottom[0].data).sum()
        if propagate_down[0]:
            bottom[0].diff[...] = self.blobs[0].data[0] * top[0].diff


class Faulty(Times):
    def forward(self, bottom, top):
        raise ZeroDivisionError("on purpose")
