"""The best class, from a ClassificationModel that is made of a net."""

import cv2
import numpy as np

model = cv2.dnn.ClassificationModel(cv2.dnn.readNet("classes.caffemodel", "classes.prototxt"))
model.setInputParams(scale=0.5, size=(224, 224), mean=(104, 117, 123), swapRB=True, crop=True)
image = cv2.imread("photo.png")
label, score = model.classify(image)
np.savez("results", label=label, score=score, scores=model.predict(image)[0])
