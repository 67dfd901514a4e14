"""Gives two layers their weights, and predicts colour from lightness."""

import cv2
import numpy as np

net = cv2.dnn.readNetFromCaffe("colour.prototxt", "colour.caffemodel")
centres = np.random.default_rng(0).integers(-110, 110, (313, 2)).transpose().reshape(2, 313, 1, 1)
net.getLayer(net.getLayerId("class8_ab")).blobs = [centres.astype("float32")]
net.getLayer(net.getLayerId("conv8_313_rh")).blobs = [np.full([1, 313], 2.606, dtype="float32")]
lab = cv2.cvtColor(cv2.imread("photo.png").astype("float32") / 255, cv2.COLOR_BGR2LAB)
net.setInput(cv2.dnn.blobFromImage(lab[:224, :224, 0] - 50))
ab = net.forward()[0, :, :, :].transpose((1, 2, 0))
np.savez("results", ab=ab, named=net.forward("class8_ab"))
