"""Draws a box round each face."""

import cv2
import numpy as np

net = cv2.dnn.readNetFromCaffe("face.prototxt", "face.caffemodel")
image = cv2.imread("photo.png")
height, width = image.shape[:2]
net.setInput(cv2.dnn.blobFromImage(image, 1.0, (300, 300), (104.0, 177.0, 123.0)))
detections = net.forward()
for i in range(detections.shape[2]):
    if detections[0, 0, i, 2] > 0.5:
        x1, y1, x2, y2 = (detections[0, 0, i, 3:7] * [width, height, width, height]).astype("int")
        cv2.rectangle(image, (x1, y1), (x2, y2), (0, 0, 255), 2)
np.savez("results", shape=detections.shape, best=detections[0, 0, :10])
