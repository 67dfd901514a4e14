function set_mode_gpu()
% Nets run on the current GPU from now on.
caffe_('set_mode_gpu');
end
