"""Finds the faces of a video's frames on another thread, with a net read from memory."""

import queue
import threading
from pathlib import Path

import cv2
import numpy as np

prototxt, weights = (np.fromfile(f"face.{kind}", np.uint8) for kind in ("prototxt", "caffemodel"))
net = cv2.dnn.readNetFromCaffe(prototxt, weights)
image = cv2.imread("photo.png")
Path("frames").mkdir(exist_ok=True)
for number in range(4):
    cv2.imwrite(f"frames/{number}.png", np.roll(image, 9 * number, axis=1))
frames, found = queue.Queue(), []


def work():
    while (frame := frames.get()) is not None:
        net.setInput(cv2.dnn.blobFromImage(frame, mean=(104, 177, 123)))
        found.append(net.forward()[0, 0, :5])


worker = threading.Thread(target=work)
worker.start()
video = cv2.VideoCapture("frames/%d.png", cv2.CAP_IMAGES)
while (frame := video.read()[1]) is not None:
    frames.put(frame)
frames.put(None)
worker.join()
np.savez("results", found=found)
