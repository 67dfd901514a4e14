"""MTCNN's first stage, which sees a picture at many sizes and has two outputs."""

import cv2
import numpy as np

cv2.setNumThreads(1)
net = cv2.dnn.readNetFromCaffe("pyramid.prototxt", "pyramid.caffemodel")
image = cv2.imread("photo.png")
results = {}
for step in (2, 3, 5, 8, 2):
    small = np.ascontiguousarray(image[::step, ::step])
    net.setInput(cv2.dnn.blobFromImage(small, 1 / 128, mean=(127.5,) * 3, swapRB=True))
    results[f"boxes{step}"], results[f"scores{step}"] = net.forward(["conv4-2", "prob1"])
np.savez("results", **results)
