classdef Layer < handle
  % A layer of a net.

  properties (SetAccess = private)
    type
    params
  end

  methods
    function self = Layer(type, ids)
      self.type = type;
      self.params = caffe.List.of(@caffe.Blob, ids);
    end
  end
end
