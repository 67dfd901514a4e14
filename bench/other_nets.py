"""Times three nets of other families and odd sizes, which no kernel was tuned for.

    python3 bench/other_nets.py --doppio build/tools/caffe --gpu all:train::bf16

The arguments are those of compare.py, with `all` standing for these three.
"""

import sys

import compare
from nets import FILLER, NETS, Builder, Net


def densenet(b: Builder, x: str) -> str:
    """BatchNorm comes before each convolution, whose 28 channels join all before them."""
    channels = 56
    x = b.pool(b.relu(b.conv_norm(x, channels, 7, s=2)), 3, 2)
    for layers in (4, 6, 8):
        for _ in range(layers):
            y = b.relu(b.conv_norm(b.relu(b.norm(x, in_place=False)), 112, 1))
            x = b.add("Concat", [x, b.conv(y, 28, 3, p=1, bias=False)])
        channels = (channels + 28 * layers) // 2
        x = b.conv(b.relu(b.norm(x, in_place=False)), channels, 1, bias=False)
        x = b.pool(x, 2, 2, how="AVE")
    return b.dense(b.global_pool(x), 200)


def inverted_residuals(b: Builder, x: str) -> str:
    """Narrow sums around wide depthwise layers, some of 5 x 5."""
    x = b.relu(b.conv_norm(x, 24, 3, s=2))
    channels = 24
    for outputs, kernel, blocks in ((24, 3, 2), (40, 5, 2), (72, 3, 3), (120, 5, 2)):
        for block in range(blocks):
            wide = 6 * channels
            y = b.relu(b.conv_norm(x, wide, 1))
            y = b.relu(b.conv_norm(y, wide, kernel, 1 if block else 2, g=wide))
            y, channels = b.conv_norm(y, outputs, 1), outputs
            x = b.add("Eltwise", [x, y]) if block else y
    return b.dense(b.global_pool(b.relu(b.conv_norm(x, 960, 1))), 200)


def unet(b: Builder, x: str) -> str:
    """Down by pooling and up by deconvolution, with a Concat across at each size."""

    def twice(x: str, outputs: int) -> str:
        return b.conv_relu(b.conv_relu(x, outputs, 3, p=1), outputs, 3, p=1)

    skips = []
    for outputs in (48, 96, 192):
        skips.append((twice(x, outputs), outputs))
        x = b.pool(skips[-1][0], 2, 2)
    x = twice(x, 384)
    for skip, outputs in reversed(skips):
        up = f"convolution_param {{ num_output: {outputs} kernel_size: 2 stride: 2 {FILLER} }}"
        x = twice(b.add("Concat", [skip, b.add("Deconvolution", [x], up)]), outputs)
    return b.global_pool(b.conv(x, 21, 1))


OTHER_NETS = {
    "densenet": Net(densenet, (3, 199, 199), 6, 96),
    "inverted": Net(inverted_residuals, (3, 161, 209), 12, 150),
    "unet": Net(unet, (3, 296, 376), 1, 12),
}

if __name__ == "__main__":
    NETS.clear()
    NETS.update(OTHER_NETS)
    sys.exit(compare.main())
