classdef Blob < caffe.Held
  % Values and their gradients. The axes are Caffe's, reversed: width, height, channels, number.

  methods
    function self = Blob(id)
      self.id = id;
    end

    function sizes = shape(self)
      sizes = caffe_('shape', self.id);
    end

    function reshape(self, sizes)
      caffe_('reshape', self.id, double(sizes));
    end

    function values = get_data(self)
      values = caffe_('get_data', self.id);
    end

    function values = get_diff(self)
      values = caffe_('get_diff', self.id);
    end

    function set_data(self, values)
      caffe_('set_data', self.id, self.fitted(values));
    end

    function set_diff(self, values)
      caffe_('set_diff', self.id, self.fitted(values));
    end
  end

  methods (Access = private)
    function values = fitted(self, values)
      wanted = self.shape();
      given = size(values);
      wanted(end + 1:numel(given)) = 1;
      given(end + 1:numel(wanted)) = 1;
      if ~isequal(given, wanted)
        error('caffe:error', 'the array has size %s, but the blob has %s; reshape the blob first', ...
              mat2str(given), mat2str(wanted));
      end
      values = single(values);
    end
  end
end
