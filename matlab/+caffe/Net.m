classdef Net < caffe.Held
  % caffe.Net(model, phase) or caffe.Net(model, weights, phase), with phase 'train' or 'test'.

  properties (SetAccess = private)
    inputs
    outputs
    layer_names
    blob_names
    layer_vec
    blob_vec
    name2layer_index
    name2blob_index
  end

  methods
    function self = Net(model, varargin)
      if isnumeric(model)  % A solver's.
        self.id = model;
      else
        narginchk(2, 3);
        self.id = caffe_('net', model, upper(varargin{end}));
      end
      about = caffe_('describe', self.id);
      self.inputs = about.inputs;
      self.outputs = about.outputs;
      self.layer_names = about.layer_names;
      self.blob_names = about.blob_names;
      self.layer_vec = caffe.List.of(@caffe.Layer, about.types, about.params);
      self.blob_vec = caffe.List.of(@caffe.Blob, about.blobs);
      self.name2layer_index = indices(about.layer_names);
      self.name2blob_index = indices(about.blob_names);
      if numel(varargin) == 2
        self.copy_from(varargin{1});
      end
    end

    function layer = layers(self, name)
      layer = named(self.layer_vec, self.name2layer_index, 'layer', name);
    end

    function blob = blobs(self, name)
      blob = named(self.blob_vec, self.name2blob_index, 'blob', name);
    end

    function blob = params(self, layer_name, index)
      layer = self.layers(layer_name);
      list = layer.params;
      blob = list(index);
    end

    function forward_prefilled(self)
      caffe_('forward', self.id);
    end

    function backward_prefilled(self)
      caffe_('backward', self.id);
    end

    function results = forward(self, arrays)
      % From a cell for each input to a cell for each output.
      self.fill(self.inputs, @set_data, arrays);
      self.forward_prefilled();
      results = cellfun(@(name) get_data(self.blobs(name)), self.outputs, 'UniformOutput', false);
    end

    function results = backward(self, arrays)
      % From a cell for each output's diff to a cell for each input's.
      self.fill(self.outputs, @set_diff, arrays);
      self.backward_prefilled();
      results = cellfun(@(name) get_diff(self.blobs(name)), self.inputs, 'UniformOutput', false);
    end

    function copy_from(self, file)
      caffe_('copy_from', self.id, file);
    end

    function reshape(self)
      caffe_('reshape_net', self.id);
    end

    function save(self, file)
      caffe_('save', self.id, file);
    end
  end

  methods (Access = private)
    function fill(self, names, set, arrays)
      if ~iscell(arrays) || numel(arrays) ~= numel(names)
        error('caffe:error', 'give a cell array with one array for each of: %s', strjoin(names', ', '));
      end
      for i = 1:numel(names)
        set(self.blobs(names{i}), arrays{i});
      end
    end
  end
end

function map = indices(names)
  map = containers.Map();
  for i = 1:numel(names)
    map(names{i}) = i;
  end
end

function item = named(list, map, kind, name)
  if ~map.isKey(name)
    error('caffe:error', 'the net has no %s "%s"', kind, name);
  end
  item = list(map(name));
end
