function values = read_mean(file)
% A binaryproto file, as width x height x channels.
values = caffe_('read_mean', file);
end
