"""Writes and reads the few file formats that the cases need: images, Caffe's protobuf messages and LMDB."""

from __future__ import annotations

import math
import random
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Malformed(Exception):
    """The bytes are not a complete file of the expected format."""


# Images


class Image(NamedTuple):
    width: int
    height: int
    rgb: bytes

    def rows(self) -> list[list[bytes]]:
        pixels = [self.rgb[at : at + 3] for at in range(0, len(self.rgb), 3)]
        return [pixels[y * self.width : (y + 1) * self.width] for y in range(self.height)]


def noise(seed: int, width: int = 8, height: int = 8) -> Image:
    return Image(width, height, random.Random(seed).randbytes(3 * width * height))


def gray(levels: Sequence[Sequence[int]], zoom: int = 1) -> Image:
    """A gray picture in which each level fills a square of `zoom` pixels a side."""
    rgb = b"".join(bytes(level for level in row for _ in range(3 * zoom)) * zoom for row in levels)
    return Image(len(levels[0]) * zoom, len(levels) * zoom, rgb)


def png(image: Image, mode: str = "rgb") -> bytes:
    """`mode` is rgb, rgb16, rgba, gray, gray-alpha or palette. Alpha is not opaque."""

    def chunk(kind: bytes, body: bytes) -> bytes:
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    palette = sorted({pixel for row in image.rows() for pixel in row})
    depth, color_type, sample = {
        "rgb": (8, 2, lambda pixel: pixel),
        "rgb16": (16, 2, lambda pixel: bytes(value for value in pixel for _ in range(2))),
        "rgba": (8, 6, lambda pixel: pixel + pixel[:1]),
        "gray": (8, 0, lambda pixel: pixel[:1]),
        "gray-alpha": (8, 4, lambda pixel: pixel[:1] + b"\x80"),
        "palette": (8, 3, lambda pixel: bytes([palette.index(pixel)])),
    }[mode]
    lines = b"".join(b"\0" + b"".join(map(sample, row)) for row in image.rows())
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(
            b"IHDR", struct.pack(">IIBBBBB", image.width, image.height, depth, color_type, 0, 0, 0)
        )
        + (chunk(b"PLTE", b"".join(palette)) if mode == "palette" else b"")
        + chunk(b"IDAT", zlib.compress(lines))
        + chunk(b"IEND", b"")
    )


def ppm(image: Image) -> bytes:
    return b"P6\n# saved by an image editor\n%d %d\n255\n" % (image.width, image.height) + image.rgb


def bmp(image: Image, top_down: bool = False) -> bytes:
    rows = image.rows() if top_down else image.rows()[::-1]
    body = b"".join(
        b"".join(pixel[::-1] for pixel in row) + bytes(-3 * image.width % 4) for row in rows
    )
    height = -image.height if top_down else image.height
    info = struct.pack(
        "<IiiHHIIiiII", 40, image.width, height, 1, 24, 0, len(body), 2835, 2835, 0, 0
    )
    return struct.pack("<2sIII", b"BM", 54 + len(body), 0, 54) + info + body


def jpeg(levels: Sequence[Sequence[int]], orientation: int = 1) -> bytes:
    """A baseline JPEG of `gray(levels, 8)`. Its blocks are flat, so every decoder gives the same pixels."""

    def segment(marker: int, body: bytes) -> bytes:
        return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body

    bits, previous = "", 128
    for level in (level for row in levels for level in row):
        step, previous = level - previous, level
        size = abs(step).bit_length()
        amplitude = (
            format(step if step > 0 else step + (1 << size) - 1, f"0{size}b") if size else ""
        )
        bits += f"{size:04b}{amplitude}0"  # The DC step, then end of block.
    bits += "1" * (-len(bits) % 8)
    exif = b"Exif\0\0MM" + struct.pack(">HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, orientation, 0, 0)
    return (
        b"\xff\xd8"
        + segment(0xE1, exif)
        + segment(0xDB, b"\0" + b"\x08" * 64)
        + segment(
            0xC0, struct.pack(">BHH4B", 8, 8 * len(levels), 8 * len(levels[0]), 1, 1, 0x11, 0)
        )
        + segment(0xC4, b"\x00" + bytes([0, 0, 0, 12]) + bytes(12) + bytes(range(12)))
        + segment(0xC4, b"\x10" + b"\x01" + bytes(15) + b"\0")
        + segment(0xDA, bytes([1, 1, 0, 0, 63, 0]))
        + int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
        + b"\xff\xd9"
    )


# Protobuf


def varint(value: int) -> bytes:
    value &= 2**64 - 1
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise Malformed("it ends inside a number")


class Message:
    """One level of a protobuf message."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            tag, at = read_varint(data, at)
            wire = tag & 7
            if tag < 8 or wire not in (0, 1, 2, 5):
                raise Malformed("it is not protobuf")
            if wire == 0:
                size = read_varint(data, at)[1] - at
            elif wire == 2:
                size, at = read_varint(data, at)
            else:
                size = 8 if wire == 1 else 4
            if at + size > len(data):
                raise Malformed("it ends inside a field")
            self.fields.setdefault(tag >> 3, []).append(data[at : at + size])
            at += size

    def raw(self, number: int) -> bytes:
        return b"".join(self.fields.get(number, []))

    def children(self, number: int) -> list[Message]:
        return [Message(data) for data in self.fields.get(number, [])]

    def integers(self, number: int) -> list[int]:
        data, at, values = self.raw(number), 0, []
        while at < len(data):
            value, at = read_varint(data, at)
            values.append(value - 2**64 if value >= 2**63 else value)
        return values

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]


class Datum(NamedTuple):
    channels: int
    height: int
    width: int
    data: bytes
    label: int

    @staticmethod
    def of(image: Image, label: int) -> Datum:
        return Datum(
            3, image.height, image.width, image.rgb[2::3] + image.rgb[1::3] + image.rgb[0::3], label
        )

    @staticmethod
    def parse(data: bytes) -> Datum:
        message = Message(data)
        return Datum(
            message.integer(1),
            message.integer(2),
            message.integer(3),
            message.raw(4),
            message.integer(5),
        )

    def serialize(self) -> bytes:
        values: list[int | bytes] = [self.channels, self.height, self.width, self.data, self.label]
        return b"".join(field(number, value) for number, value in enumerate(values, 1))


Weights = dict[str, list[bytes]]  # For each layer that has any, its blobs as little-endian floats.


def blob(shape: Sequence[int], seed: int = 0) -> bytes:
    source = random.Random(seed)
    values = [source.uniform(-0.3, 0.3) for _ in range(math.prod(shape))]
    return field(5, struct.pack(f"<{len(values)}f", *values)) + field(
        7, field(1, b"".join(map(varint, shape)))
    )


def blob_data(message: Message) -> bytes:
    shapes = message.children(7)
    shape = (
        shapes[0].integers(1) if shapes else [message.integer(number) for number in (1, 2, 3, 4)]
    )
    if len(message.raw(5)) != 4 * math.prod(shape):
        raise Malformed("a blob does not fill its shape")
    return message.raw(5)


def caffemodel(layers: dict[str, list[tuple[int, ...]]]) -> bytes:
    """Weights for the named layers, given the shapes of their blobs."""
    return field(1, b"tiny") + b"".join(
        field(
            100, field(1, name.encode()) + b"".join(field(7, blob(shape, seed)) for shape in shapes)
        )
        for seed, (name, shapes) in enumerate(layers.items())
    )


def read_caffemodel(data: bytes) -> Weights:
    layers = [layer for layer in Message(data).children(100) if 7 in layer.fields]
    return {
        layer.raw(1).decode(errors="replace"): list(map(blob_data, layer.children(7)))
        for layer in layers
    }


def read_history(solverstate: bytes) -> list[bytes]:
    return list(map(blob_data, Message(solverstate).children(3)))


def all_finite(floats: bytes) -> bool:
    return all(math.isfinite(value) for (value,) in struct.iter_unpack("<f", floats))


# LMDB (data.mdb, 64-bit little-endian)

PAGE_SIZE = 4096
BRANCH, LEAF, META = 1, 2, 8
MAGIC, NO_PAGE = 0xBEEFC0DE, 2**64 - 1
PAGE_HEADER = struct.Struct("<QHHHH")  # Number, padding, flags, start and end of the free space.
NODE_HEADER = struct.Struct("<IHH")  # Value size or child page, flags, key size.
TREE = struct.Struct(
    "<IHHQQQQQ"
)  # Page size, flags, depth, branch, leaf and overflow pages, entries, root.


def lmdb(records: dict[str, bytes]) -> bytes:
    """A database of at most a few hundred records, each under 1,000 bytes."""

    def page(number: int, flags: int, entries: list[tuple[int, bytes, bytes]]) -> bytes:
        nodes, offsets = b"", b""
        for size, key, value in entries:
            node = NODE_HEADER.pack(size, 0, len(key)) + key + value
            nodes = node + bytes(len(node) % 2) + nodes
            offsets += struct.pack("<H", PAGE_SIZE - len(nodes))
        head = (
            PAGE_HEADER.pack(
                number, 0, flags, PAGE_HEADER.size + len(offsets), PAGE_SIZE - len(nodes)
            )
            + offsets
        )
        return head.ljust(PAGE_SIZE - len(nodes), b"\0") + nodes

    entries = [(len(value), key.encode(), value) for key, value in sorted(records.items())]
    leaves = [entries[at : at + 3] for at in range(0, len(entries), 3)]
    pages = [page(2 + index, LEAF, leaf) for index, leaf in enumerate(leaves)]
    if len(leaves) > 1:
        children = [
            (2 + index, leaf[0][1] if index else b"", b"") for index, leaf in enumerate(leaves)
        ]
        pages.append(page(2 + len(leaves), BRANCH, children))
    last = 1 + len(pages)
    branches, root = len(pages) - len(leaves), last if pages else NO_PAGE
    meta = (
        struct.pack("<IIQQ", MAGIC, 1, 0, 1 << 20)
        + TREE.pack(PAGE_SIZE, 8, 0, 0, 0, 0, 0, NO_PAGE)
        + TREE.pack(0, 0, min(len(pages), 2), branches, len(leaves), 0, len(entries), root)
    )
    metas = [
        PAGE_HEADER.pack(turn, 0, META, 0, 0) + meta + struct.pack("<QQ", last, turn)
        for turn in (0, 1)
    ]
    return b"".join(part.ljust(PAGE_SIZE, b"\0") for part in metas + pages)


def read_lmdb(data: bytes) -> list[bytes]:
    """The values, in key order."""

    def walk(number: int, page_size: int) -> Iterator[bytes]:
        start = number * page_size
        _, _, flags, free, _ = PAGE_HEADER.unpack_from(data, start)
        for (offset,) in struct.iter_unpack("<H", data[start + PAGE_HEADER.size : start + free]):
            size, node_flags, key_size = NODE_HEADER.unpack_from(data, start + offset)
            at = start + offset + NODE_HEADER.size + key_size
            if flags & BRANCH:
                yield from walk(size | node_flags << 32, page_size)
                continue
            if node_flags & 1:  # The value lies on overflow pages.
                at = struct.unpack_from("<Q", data, at)[0] * page_size + PAGE_HEADER.size
            yield data[at : at + size]

    try:
        if struct.unpack_from("<I", data, 16)[0] != MAGIC:
            raise Malformed("it is not an LMDB file")
        size = TREE.unpack_from(data, 40)[0]
        newest = max((0, size), key=lambda start: struct.unpack_from("<Q", data, start + 144))
        root = TREE.unpack_from(data, newest + 88)[-1]
        return [] if root == NO_PAGE else list(walk(root, size))
    except (struct.error, RecursionError) as error:
        raise Malformed("its LMDB pages are incomplete") from error
