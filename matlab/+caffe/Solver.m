classdef Solver < caffe.Held
  % caffe.Solver(file) trains as that prototxt says.

  properties (SetAccess = private)
    net
    test_nets
  end

  methods
    function self = Solver(file)
      self.id = caffe_('solver', file);
      ids = caffe_('nets', self.id);
      self.net = caffe.Net(ids{1});
      self.test_nets = caffe.List.of(@caffe.Net, ids(2:end));
    end

    function count = iter(self)
      count = caffe_('iter', self.id);
    end

    function step(self, iterations)
      caffe_('step', self.id, double(iterations));
    end

    function solve(self)
      caffe_('solve', self.id);
    end

    function restore(self, file)
      caffe_('restore', self.id, file);
    end
  end
end
