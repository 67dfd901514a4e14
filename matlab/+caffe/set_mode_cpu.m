function set_mode_cpu()
% Nets run on the CPU from now on.
caffe_('set_mode_cpu');
end
