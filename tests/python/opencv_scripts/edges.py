"""Holistically-nested edges, whose Crop layers cut out the centre."""

import cv2
import numpy as np


class CropLayer:
    def __init__(self, params, blobs):
        self.top = self.left = self.height = self.width = 0

    def getMemoryShapes(self, inputs):
        (batch, channels, height, width), (_, _, self.height, self.width) = inputs
        self.top, self.left = (height - self.height) // 2, (width - self.width) // 2
        return [[batch, channels, self.height, self.width]]

    def forward(self, inputs):
        rows = inputs[0][:, :, self.top : self.top + self.height]
        return [rows[:, :, :, self.left : self.left + self.width]]


net = cv2.dnn.readNetFromCaffe("edges.prototxt", "edges.caffemodel")
cv2.dnn_registerLayer("Crop", CropLayer)
image = cv2.imread("photo.png")
results = {}
for name, part in (("whole", image), ("part", image[:90, :131])):
    net.setInput(cv2.dnn.blobFromImage(part, mean=(104.007, 116.669, 122.679)))
    results[name] = net.forward()[0, 0]
np.savez("results", **results)
