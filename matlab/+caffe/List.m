classdef List
  % Stands for an array of objects, which Octave does not have: list(i), numel and length.

  properties (Access = private)
    items
  end

  methods (Static)
    function list = of(make, varargin)
      % Calls make with the elements of each place in the cell arrays.
      list = caffe.List();
      list.items = cellfun(make, varargin{:}, 'UniformOutput', false);
    end
  end

  methods
    function varargout = subsref(self, steps)
      item = self.items{steps(1).subs{:}};
      if numel(steps) == 1
        varargout = {item};
      else
        [varargout{1:nargout}] = subsref(item, steps(2:end));
      end
    end

    function count = length(self)
      count = numel(self.items);
    end

    function count = numel(self, varargin)
      % MATLAB also asks this, with the indices, for the number of results of an indexing.
      count = 1;
      if nargin == 1
        count = numel(self.items);
      end
    end

    function answer = isempty(self)
      answer = isempty(self.items);
    end

    function index = end(self, ~, ~)
      index = numel(self.items);
    end
  end
end
