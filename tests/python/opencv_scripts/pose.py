"""The peaks of a pose net's heat maps. Its file gives the input a size of 1 x 1."""

import cv2
import numpy as np

net = cv2.dnn.readNetFromCaffe("pose.prototxt", "pose.caffemodel")
frame = cv2.imread("photo.png")
net.setInput(cv2.dnn.blobFromImage(frame, 1.0 / 255, (184, 160), (0, 0, 0), False, False))
output = net.forward()
peaks = [cv2.minMaxLoc(output[0, i, :, :])[1] for i in range(15)]
np.savez("results", output=output, peaks=peaks)
