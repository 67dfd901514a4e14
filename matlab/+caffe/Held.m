classdef Held < handle
  % An object of the library, which is freed with the last reference to it.

  properties (Access = protected)
    id = 0
  end

  methods
    function delete(self)
      caffe_('release', self.id);
    end
  end
end
