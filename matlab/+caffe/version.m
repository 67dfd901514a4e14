function text = version()
% That of the Caffe whose interface this is.
text = '1.0.0';
end
