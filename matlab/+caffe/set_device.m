function set_device(device_id)
% Chooses a GPU. They are numbered from 0.
caffe_('set_device', double(device_id));
end
