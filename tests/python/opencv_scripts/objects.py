"""MobileNet-SSD, with the scale and the mean given to setInput."""

import cv2
import numpy as np

net = cv2.dnn.readNet("objects.caffemodel", "objects.prototxt")
net.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
net.setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)
blob = cv2.dnn.blobFromImage(cv2.imread("photo.png"), size=(300, 300), ddepth=cv2.CV_8U)
net.setInput(blob, "data", scalefactor=0.007843, mean=(127.5, 127.5, 127.5))
detections = net.forward("detection_out")
ticks, layers = net.getPerfProfile()
print(f"Inference time: {ticks * 1000.0 / cv2.getTickFrequency():.2f} ms")
np.savez("results", shape=detections.shape, best=detections[0, 0, :10], layers=len(layers))
