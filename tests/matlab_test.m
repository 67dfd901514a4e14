% Run by packages.sh, in a folder with LeNet's files and an ankle boot's picture.
caffe.set_mode_cpu();
solver = caffe.Solver('solver.prototxt');
solver.step(100);
assert(solver.iter(), 100);
solver.solve();
assert(numel(solver.test_nets), 1);
solver.test_nets(1).forward_prefilled();
assert(solver.test_nets(1).blobs('accuracy').get_data() > 0.7);
solver.net.save('octave.caffemodel');
solver.step(1);
solver.restore('lenet_iter_200.solverstate');
assert(solver.iter(), 200);

net = caffe.Net('deploy.prototxt', 'octave.caffemodel', 'test');
assert(net.inputs, {'data'});
assert(net.blobs('data').shape, [28, 28, 1, 1]);
assert(net.layers('conv1').type, 'Convolution');
assert(net.layer_vec(net.name2layer_index('conv1')).params(1).shape, [5, 5, 1, 20]);
image = (caffe.io.load_image('boot.pgm') - 73) * 0.011;
scores = net.forward({image});
[~, best] = max(scores{1});
assert(best, 10);

% An inner blob, against Octave's own convolution.
kernels = net.params('conv1', 1).get_data();
biases = net.params('conv1', 2).get_data();
maps = net.blobs('conv1').get_data();
assert(maps(:, :, 3), filter2(kernels(:, :, 1, 3), image, 'valid') + biases(3), 1e-4);

net.blobs('data').reshape([28, 28, 1, 2]);
net.reshape();
assert(net.blob_vec(numel(net.blob_vec)).shape, [10, 2]);

% y = W' * x, and so dx = W * dy.
file = fopen('linear.prototxt', 'w');
fputs(file, ['force_backward: true input: "x" input_shape { dim: [1, 3] } layer { name: "y" ', ...
             'type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 } }']);
fclose(file);
linear = caffe.get_net('linear.prototxt', 'train');
linear.params('y', 1).set_data([1, 2; 3, 4; 5, 6]);
assert(linear.forward({[1; 0; 2]}), {single([11; 14])});
assert(linear.backward({[1; -2]}), {single([-3; -5; -7])});

values = reshape(single(1:24), 4, 3, 2);
caffe.io.write_mean(values, 'octave.binaryproto');
assert(caffe.io.read_mean('octave.binaryproto'), values);

fail('caffe.Net(''missing.prototxt'', ''test'')', 'missing.prototxt');
fail('net.blobs(''nothing'')', 'no blob "nothing"');
fail('net.forward({zeros(3)})', 'has size \[3 3 1 1\], but the blob has \[28 28 1 2\]');
blob = linear.blobs('y');
clear linear;
assert(blob.get_data(), single([11; 14]));

% A JPEG whose top left corner is white, with each EXIF orientation.
imwrite(uint8(255 * kron([1, 0, 0; 0, 0, 0], ones(8))), 'plain.jpg');
file = fopen('plain.jpg');
bytes = fread(file)';
fclose(file);
corners = [1, 1; 24, 1; 24, 16; 1, 16; 1, 1; 16, 1; 16, 24; 1, 24];
for orientation = 1:8
  exif = [255, 225, 0, 34, double('Exif'), 0, 0, double('MM'), 0, 42, 0, 0, 0, 8, 0, 1, ...
          1, 18, 0, 3, 0, 0, 0, 1, 0, orientation, 0, 0, 0, 0, 0, 0];
  file = fopen('turned.jpg', 'w');
  fwrite(file, [bytes(1:2), exif, bytes(3:end)]);
  fclose(file);
  turned = caffe.io.load_image('turned.jpg');
  assert(size(turned), circshift([24, 16], orientation > 4));
  assert(turned(corners(orientation, 1), corners(orientation, 2)) > 0);
end
caffe.reset_all();
fail('net.reshape()', 'no longer exists');
disp('matcaffe passed');
