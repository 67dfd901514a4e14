"""The five best classes of each picture of a batch."""

import cv2
import numpy as np

net = cv2.dnn.readNetFromCaffe(prototxt="classes.prototxt", caffeModel="classes.caffemodel")
image = cv2.imread("photo.png")
pictures = [image[:224, :224], image[-224:, -224:], cv2.flip(image[:224, :224], 1)]
net.setInput(cv2.dnn.blobFromImages(pictures, 1, (224, 224), (104, 117, 123)))
scores = net.forward()
np.savez("results", scores=scores, best=np.argsort(scores)[:, ::-1][:, :5])
