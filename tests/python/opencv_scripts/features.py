"""Looks inside a net: its layers, its filters, and several results of one pass."""

import cv2
import numpy as np

net = cv2.dnn.readNetFromCaffe("age.prototxt", "age.caffemodel")
names = net.getLayerNames()
outputs = [names[i - 1] for i in net.getUnconnectedOutLayers()]
assert outputs == list(net.getUnconnectedOutLayersNames())
net.setInput(cv2.dnn.blobFromImage(cv2.imread("photo.png")[:227, :227], mean=(78, 88, 115)))
pooled, features, scores = net.forward(["pool1", "fc8", *outputs])
filters = net.getLayer(net.getLayerId("conv1")).blobs[0]
np.savez("results", names=names, pooled=pooled, features=features, scores=scores, filters=filters)
