"""Two nets on each of several crops, whose results are kept until the end."""

import cv2 as cv
import numpy as np

MEAN = (78.4263377603, 87.7689143744, 114.895847746)
age_net = cv.dnn.readNet("age.caffemodel", "age.prototxt")
gender_net = cv.dnn.readNet("gender.prototxt", "gender.caffemodel")
frame = cv.imread("photo.png")
ages, genders = [], []
for x1, y1, x2, y2 in [(0, 0, 227, 227), (20, 10, 247, 237)]:
    blob = cv.dnn.blobFromImage(frame[y1:y2, x1:x2], 1.0, (227, 227), MEAN, swapRB=False)
    gender_net.setInput(blob)
    genders.append(gender_net.forward())
    age_net.setInput(blob)
    ages.append(age_net.forward())
    print(["Male", "Female"][genders[-1][0].argmax()], ages[-1][0].argmax())
np.savez("results", ages=ages, genders=genders)
