"""Trains LeNet and classifies an image: lenet.py solver.prototxt deploy.prototxt image.png"""

import sys

import caffe

solver_file, deploy_file, image_file = sys.argv[1:]
solver = caffe.get_solver(solver_file)
solver.step(solver.param.max_iter)
solver.net.save("lenet.caffemodel")
print("accuracy", solver.test_nets[0].forward()["accuracy"])

classifier = caffe.Classifier(
    deploy_file, "lenet.caffemodel", raw_scale=255, mean=[73], input_scale=0.011
)
image = caffe.io.load_image(image_file, color=False)
print("class", classifier.predict([image], oversample=False)[0].argmax())
