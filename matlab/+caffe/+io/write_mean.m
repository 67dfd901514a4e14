function write_mean(values, file)
% Writes width x height x channels as a binaryproto file.
caffe_('write_mean', single(values), file);
end
