"""Boxes in pixels, from a DetectionModel."""

import cv2
import numpy as np

model = cv2.dnn_DetectionModel("face.caffemodel", "face.prototxt")
model.setInputSize(300, 300)
model.setInputMean((104, 177, 123))
classes, scores, boxes = model.detect(cv2.imread("photo.png"), confThreshold=0.5)
np.savez("results", classes=classes[:10], scores=scores[:10], boxes=boxes[:10])
